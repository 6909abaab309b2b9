//! Messages as `consume`, `table` and `get --json` print them.

use std::borrow::Cow;

use base64::prelude::{BASE64_STANDARD, Engine};
use lastword::MessageRef;

use super::{csv, json};
use crate::process::failure::Result;

/// The columns of CSV and TSV output.
pub const COLUMNS: [&str; 11] = [
    "queue",
    "offset",
    "timestamp",
    "key",
    "value",
    "tag",
    "headers",
    "expires",
    "tombstone",
    "key_base64",
    "value_base64",
];

const FLUSH_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum Format {
    /// One JSON object a line
    #[default]
    Jsonl,
    /// Rows under a header, separated by commas
    Csv,
    /// Rows under a header, separated by tabs
    Tsv,
}

#[derive(Clone, Copy, Default, clap::Args)]
pub struct Style {
    /// How messages are printed
    #[arg(long, value_name = "F", value_enum, default_value_t, ignore_case = true)]
    format: Format,

    /// In CSV and TSV, do not put ' before a cell that a spreadsheet would run as a formula
    #[arg(long)]
    raw: bool,
}

/// Gathers lines, so that printing costs one system call for many.
pub struct Printer {
    rows: Option<csv::Writer>,
    buffer: Vec<u8>,
    /// Until the first flush, how much is gathered before it.
    held_back: Option<usize>,
}

impl Printer {
    pub fn new(Style { format, raw }: Style) -> Self {
        let delimiter = match format {
            Format::Jsonl => None,
            Format::Csv => Some(b','),
            Format::Tsv => Some(b'\t'),
        };
        let (guard_formulas, for_terminal) = (!raw, super::is_terminal());
        let rows =
            delimiter.map(|delimiter| csv::Writer { delimiter, guard_formulas, for_terminal });
        let mut buffer = Vec::new();
        rows.inspect(|rows| rows.row(&mut buffer, COLUMNS.map(Some)));
        Self { rows, buffer, held_back: Some(FLUSH_BYTES) }
    }

    /// Gathers this much before anything leaves the process.
    pub fn hold_back(&mut self, bytes: usize) {
        self.held_back = Some(bytes);
    }

    /// Whether anything has left the process.
    pub fn has_begun(&self) -> bool {
        self.held_back.is_none()
    }

    pub fn print(&mut self, message: MessageRef<'_>) -> Result {
        match self.rows {
            None => line(&mut self.buffer, message),
            Some(rows) => rows.row(&mut self.buffer, cells(message).iter().map(Option::as_deref)),
        }
        if self.buffer.len() >= self.held_back.unwrap_or(FLUSH_BYTES) {
            self.flush()
        } else {
            Ok(())
        }
    }

    /// Returns once all that was printed has left the process.
    pub fn flush(&mut self) -> Result {
        let written = super::write(&self.buffer);
        self.buffer.clear();
        self.held_back = None;
        written
    }
}

fn line(out: &mut Vec<u8>, message: MessageRef<'_>) {
    out.extend_from_slice(b"{\"queue\":");
    json::number(out, message.queue());
    out.extend_from_slice(b",\"offset\":");
    json::number(out, message.offset());
    out.extend_from_slice(b",\"timestamp\":");
    json::number(out, message.timestamp());
    json::bytes_field(out, "key", message.key());
    json::bytes_field(out, "value", message.value());
    if let Some(tag) = message.tag() {
        out.extend_from_slice(b",\"tag\":");
        json::string(out, tag);
    }
    if message.headers().next().is_some() {
        out.extend_from_slice(b",\"headers\":");
        json::headers(out, message.headers());
    }
    if let Some(expires) = message.expires() {
        out.extend_from_slice(b",\"expires\":");
        json::number(out, expires);
    }
    out.extend_from_slice(b"}\n");
}

/// In the order of [`COLUMNS`].
///
/// Text that only looks as if it were guarded must not lose its first character when it is read
/// back. Such a key or value is also given in base64, and such a tag is guarded.
fn cells(message: MessageRef<'_>) -> [Option<Cow<'_, str>>; COLUMNS.len()] {
    let looks_guarded = |text: &str| csv::unguard(text) != text;
    let [(key, key_base64), (value, value_base64)] = [message.key(), message.value()].map(|part| {
        let text = part.and_then(|bytes| str::from_utf8(bytes).ok());
        let encoded = part.filter(|_| text.is_none_or(looks_guarded));
        (text.map(Cow::from), encoded.map(|bytes| Cow::from(BASE64_STANDARD.encode(bytes))))
    });
    let tag = message.tag().filter(|tag| !tag.is_empty());
    let mut headers = Vec::new();
    if message.headers().next().is_some() {
        json::headers(&mut headers, message.headers());
    }
    [
        Some(message.queue().to_string().into()),
        Some(message.offset().to_string().into()),
        Some(message.timestamp().to_string().into()),
        key,
        value.filter(|value| !value.is_empty()),
        tag.map(|tag| if looks_guarded(tag) { format!("'{tag}").into() } else { tag.into() }),
        (!headers.is_empty()).then(|| String::from_utf8_lossy(&headers).into_owned().into()),
        message.expires().map(|millis| millis.to_string().into()),
        Some(message.value().is_none().to_string().into()),
        key_base64,
        value_base64,
    ]
}
