//! Turns the input's bytes into UTF-8: unpacks gzip, and transcodes other encodings.

use std::io::{self, BufReader, Cursor, Read};

use encoding_rs::{Decoder, DecoderResult, Encoding, UTF_8};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;

type Stream = Box<dyn Read>;

pub fn parse_encoding(label: &str) -> Result<&'static Encoding, &'static str> {
    Encoding::for_label_no_replacement(label.as_bytes())
        .ok_or("not a known encoding; try utf-8, utf-16le, windows-1252, shift_jis or gbk")
}

/// Returns the text in `bytes` without its byte-order mark. The mark overrides `encoding`.
///
/// UTF-8 passes through unchecked: the parsers report a bad byte with its line, and the dumps of
/// Kafka's tools may hold binary values.
pub fn to_utf8(mut bytes: Stream, encoding: Option<&'static Encoding>) -> io::Result<Stream> {
    let mut magic = read_magic(&mut bytes)?;
    if magic.starts_with(b"\x1f\x8b") {
        // After a small read, gzip would wait on the pipe while it still holds unpacked bytes.
        let gunzip = Gunzip(MultiGzDecoder::new(Cursor::new(magic).chain(bytes)));
        bytes = Box::new(BufReader::with_capacity(64 << 10, gunzip));
        magic = read_magic(&mut bytes)?;
    }
    if let Some(what) = unsupported(&magic, encoding) {
        return Err(io::Error::other(format!("the input is {what}")));
    }
    let encoding = Encoding::for_bom(&magic).map(|(marked, _)| marked).or(encoding);
    let encoding = encoding.filter(|&encoding| encoding != UTF_8);
    let decoder = encoding.map(Encoding::new_decoder_without_bom_handling);
    let bytes = Cursor::new(magic).chain(bytes);
    let bytes = Validator { bytes, decoder, is_malformed: false, has_ended: false };
    let mut builder = DecodeReaderBytesBuilder::new();
    Ok(Box::new(builder.encoding(encoding).utf8_passthru(true).strip_bom(true).build(bytes)))
}

/// Waits for the first four bytes. No message is shorter, so this delays none.
fn read_magic(bytes: &mut Stream) -> io::Result<Vec<u8>> {
    let mut magic = Vec::new();
    bytes.take(4).read_to_end(&mut magic).map(|_| magic)
}

/// Describes a file that would be misread as text, and says what to do with it.
fn unsupported(magic: &[u8], encoding: Option<&Encoding>) -> Option<&'static str> {
    Some(match magic {
        b"PK\x03\x04" => "a zip archive or an Excel workbook; unpack it, or save it as CSV",
        b"\xd0\xcf\x11\xe0" => "an Excel workbook; save it as CSV",
        b"\x28\xb5\x2f\xfd" => "compressed with zstd; pipe it through \"zstd -dc\"",
        b"\xfd7zX" => "compressed with xz; pipe it through \"xz -dc\"",
        b"\xff\xfe\0\0" | b"\0\0\xfe\xff" => "UTF-32; save it as UTF-8",
        _ if encoding.is_some() => return None,
        [1..=255, 0, 1..=255, 0] => "UTF-16 with no byte-order mark; pass --encoding utf-16le",
        [0, 1..=255, 0, 1..=255] => "UTF-16 with no byte-order mark; pass --encoding utf-16be",
        _ => return None,
    })
}

struct Gunzip<R>(MultiGzDecoder<R>);

impl<R: Read> Read for Gunzip<R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        self.0.read(out).map_err(|error| {
            io::Error::new(error.kind(), format!("the gzip data is cut short or damaged ({error})"))
        })
    }
}

/// Passes bytes on unchanged up to the first malformed sequence, and then fails.
///
/// `encoding_rs_io` has no strict mode. It turns such a sequence into U+FFFD, which cannot be told
/// afterwards from a U+FFFD that the file really holds.
struct Validator<R> {
    bytes: R,
    /// `None` for UTF-8.
    decoder: Option<Decoder>,
    is_malformed: bool,
    /// A terminal can be read again after its end, so the end is remembered.
    has_ended: bool,
}

impl<R: Read> Read for Validator<R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let Some(decoder) = &mut self.decoder else { return self.bytes.read(out) };
        if self.is_malformed {
            let name = decoder.encoding().name();
            return Err(io::Error::other(format!(
                "the text is not valid {name}; check --encoding"
            )));
        }
        if self.has_ended {
            return Ok(0);
        }
        let count = self.bytes.read(out)?;
        self.has_ended = count == 0;
        let mut text = vec![0; 3 * count + 16];
        let (result, read, _) =
            decoder.decode_to_utf8_without_replacement(&out[..count], &mut text, count == 0);
        let DecoderResult::Malformed(bad, after) = result else { return Ok(count) };
        self.is_malformed = true;
        let valid = read.saturating_sub((bad + after).into());
        if valid == 0 { self.read(out) } else { Ok(valid) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Like a terminal, it gives one chunk for each read, and an empty one for Ctrl-D.
    struct Terminal(std::array::IntoIter<&'static [u8], 3>);

    impl Read for Terminal {
        fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
            self.0.next().unwrap_or_default().read(out)
        }
    }

    #[test]
    fn transcoded_input_ends_at_the_first_end_of_a_terminal() {
        let typed = Terminal([&b"k,\xe9\n"[..], b"", b"later\n"].into_iter());
        let text = to_utf8(Box::new(typed), Some(encoding_rs::WINDOWS_1252)).unwrap();
        assert_eq!(io::read_to_string(text).unwrap(), "k,é\n");
    }
}
