//! Writes JSON in which no character that a terminal would act on is left raw.

use std::borrow::Cow;
use std::io::{Result, Write};
use std::mem;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Serialize, Serializer};
use serde_json::ser::{CharEscape, CompactFormatter, Formatter};

use super::terminal::is_unsafe;

const INFALLIBLE: &str = "a Vec takes any write, and every map has strings for keys";

fn serializer(out: &mut Vec<u8>) -> serde_json::Serializer<&mut Vec<u8>, TerminalSafe> {
    serde_json::Serializer::with_formatter(out, TerminalSafe)
}

/// Appends one object and a line end to a buffer, a field at a time.
pub struct LineWriter<'a> {
    out: &'a mut Vec<u8>,
    is_first: bool,
}

impl<'a> LineWriter<'a> {
    pub fn new(out: &'a mut Vec<u8>) -> Self {
        out.push(b'{');
        Self { out, is_first: true }
    }

    /// The name must need no escape. A `Serializer`'s scan of it nearly doubles the time to print.
    #[inline]
    pub fn field(&mut self, name: &'static str, value: &impl Serialize) -> &mut Self {
        let start: &[u8] = if mem::take(&mut self.is_first) { b"\"" } else { b",\"" };
        self.out.extend_from_slice(start);
        self.out.extend_from_slice(name.as_bytes());
        self.out.extend_from_slice(b"\":");
        value.serialize(&mut serializer(self.out)).expect(INFALLIBLE);
        self
    }

    /// Leaves the field out if it has no value.
    #[inline]
    pub fn optional(&mut self, name: &'static str, value: Option<impl Serialize>) -> &mut Self {
        match value {
            Some(value) => self.field(name, &value),
            None => self,
        }
    }

    pub fn end(&mut self) {
        self.out.extend_from_slice(b"}\n");
    }
}

/// Appends a value and a line end.
pub fn write_line(out: &mut Vec<u8>, value: &impl Serialize) {
    value.serialize(&mut serializer(out)).expect(INFALLIBLE);
    out.push(b'\n');
}

pub fn to_string(value: &impl Serialize) -> String {
    let mut out = Vec::new();
    value.serialize(&mut serializer(&mut out)).expect(INFALLIBLE);
    String::from_utf8(out).expect("serde_json writes UTF-8")
}

/// An object with these fields, in this order.
pub fn object<'a>(fields: impl Iterator<Item = (Cow<'a, str>, &'a str)>) -> Vec<u8> {
    let mut out = Vec::new();
    let fields = fields.map(|(name, text)| (name, JsonBytes::new(text.as_bytes())));
    serializer(&mut out).collect_map(fields).expect(INFALLIBLE);
    out
}

/// Bytes as a string, or as `{"base64":…}` if they are not UTF-8.
#[derive(Serialize)]
#[serde(untagged)]
pub enum JsonBytes<'a> {
    /// The fast path, since `serde_json` scans a `str` for escapes a byte at a time.
    #[serde(serialize_with = "serialize_unescaped")]
    Unescaped(&'a [u8]),
    Text(&'a str),
    Binary {
        base64: String,
    },
}

impl<'a> JsonBytes<'a> {
    #[inline]
    pub fn new(bytes: &'a [u8]) -> Self {
        if needs_no_escape(bytes) {
            return Self::Unescaped(bytes);
        }
        let binary = |_| Self::Binary { base64: BASE64_STANDARD.encode(bytes) };
        str::from_utf8(bytes).map_or_else(binary, Self::Text)
    }
}

fn serialize_unescaped<S: Serializer>(bytes: &[u8], to: S) -> std::result::Result<S::Ok, S::Error> {
    to.serialize_bytes(bytes)
}

/// Whether the bytes can stand between quotes as they are.
#[inline]
fn needs_no_escape(bytes: &[u8]) -> bool {
    // With no early exit, the compiler vectorizes the loop.
    let is_plain = |byte: u8| matches!(byte, b' '..=b'~') & (byte != b'"') & (byte != b'\\');
    bytes.iter().fold(true, |plain, &byte| plain & is_plain(byte))
}

/// JSON only requires escapes below U+0020. This also escapes the unsafe characters above it.
struct TerminalSafe;

impl Formatter for TerminalSafe {
    #[inline]
    fn write_string_fragment<W: Write + ?Sized>(&mut self, out: &mut W, text: &str) -> Result<()> {
        let mut rest = text;
        if !needs_no_escape(text.as_bytes()) {
            while let Some((at, character)) = rest.char_indices().find(|&(_, c)| is_unsafe(c)) {
                write!(out, "{}\\u{:04x}", &rest[..at], u32::from(character))?;
                rest = &rest[at + character.len_utf8()..];
            }
        }
        out.write_all(rest.as_bytes())
    }

    /// Backspace and form feed are spelled by number. A row under `--key-field` is stored as this
    /// JSON, so the spelling is part of its value.
    fn write_char_escape<W: Write + ?Sized>(
        &mut self,
        out: &mut W,
        code: CharEscape,
    ) -> Result<()> {
        match code {
            CharEscape::Backspace => out.write_all(br"\u0008"),
            CharEscape::FormFeed => out.write_all(br"\u000c"),
            other => CompactFormatter.write_char_escape(out, other),
        }
    }

    /// Writes [`JsonBytes::Unescaped`] as a string.
    #[inline]
    fn write_byte_array<W: Write + ?Sized>(&mut self, out: &mut W, bytes: &[u8]) -> Result<()> {
        debug_assert!(needs_no_escape(bytes));
        [b"\"", bytes, b"\""].into_iter().try_for_each(|part| out.write_all(part))
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_string_reads_back_the_same_and_holds_no_control_character() {
        let text: String = ('\0'..'\u{2100}').chain(['😀']).collect();
        let json = super::to_string(&text);
        assert_eq!(serde_json::from_str::<String>(&json).unwrap(), text);
        assert!(!json.contains(super::is_unsafe));
        assert!(json.contains(r"\u0008\t\n\u000b\u000c\r"));
    }
}
