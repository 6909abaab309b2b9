//! From the input's bytes to UTF-8: gzip, byte-order marks and other encodings.

use std::io::{self, BufRead, BufReader, Cursor, Read};

use encoding_rs::{Decoder, DecoderResult, Encoding, UTF_8, UTF_16BE, UTF_16LE};
use flate2::read::MultiGzDecoder;

type Stream = Box<dyn Read>;

const CHUNK_BYTES: usize = 64 << 10;

const GZIP: &[u8] = b"\x1f\x8b";

/// Files that people hand over by mistake, by their first four bytes.
const NOT_READ: [(&[u8], &str); 6] = [
    (b"PK\x03\x04", "a zip archive or an Excel workbook; unpack it, or save it as CSV"),
    (b"\xd0\xcf\x11\xe0", "an Excel workbook; save it as CSV"),
    (b"\x28\xb5\x2f\xfd", "compressed with zstd; pipe it through \"zstd -dc\""),
    (b"\xfd7zX", "compressed with xz; pipe it through \"xz -dc\""),
    (b"\xff\xfe\0\0", "UTF-32; save it as UTF-8"),
    (b"\0\0\xfe\xff", "UTF-32; save it as UTF-8"),
];

pub fn encoding(label: &str) -> Result<&'static Encoding, String> {
    Encoding::for_label_no_replacement(label.as_bytes()).ok_or_else(|| {
        "not a known encoding; try utf-8, utf-16le, windows-1252, shift_jis or gbk".to_owned()
    })
}

/// The text in `bytes`, without its byte-order mark, which overrules `encoding`.
///
/// UTF-8 passes unchecked, so that a fault in it is found on its own line.
pub fn text(mut bytes: Stream, encoding: Option<&'static Encoding>) -> io::Result<Stream> {
    let mut head = first_bytes(&mut bytes)?;
    if head.starts_with(GZIP) {
        bytes = Box::new(Gunzip(MultiGzDecoder::new(Cursor::new(head).chain(bytes))));
        head = first_bytes(&mut bytes)?;
    }
    if let Some((_, what)) = NOT_READ.iter().find(|(magic, _)| head.starts_with(magic)) {
        return Err(io::Error::other(format!("the input is {what}")));
    }
    let (encoding, mark) =
        Encoding::for_bom(&head).unwrap_or_else(|| (encoding.unwrap_or(unmarked(&head)), 0));
    let bytes: Stream = Box::new(Cursor::new(head.split_off(mark)).chain(bytes));
    Ok(if encoding == UTF_8 { bytes } else { Box::new(Transcoder::new(bytes, encoding)) })
}

/// What has arrived, once that is four bytes. No message is shorter, so the wait delays none.
fn first_bytes(bytes: &mut Stream) -> io::Result<Vec<u8>> {
    let mut reader = BufReader::with_capacity(CHUNK_BYTES, bytes);
    let mut head = Vec::new();
    reader.by_ref().take(4).read_to_end(&mut head)?;
    head.extend_from_slice(reader.buffer());
    Ok(head)
}

/// Every format starts with ASCII, whose other byte in UTF-16 is zero.
fn unmarked(head: &[u8]) -> &'static Encoding {
    match head {
        [1..=255, 0, 1..=255, 0, ..] => UTF_16LE,
        [0, 1..=255, 0, 1..=255, ..] => UTF_16BE,
        _ => UTF_8,
    }
}

struct Gunzip<R>(MultiGzDecoder<R>);

impl<R: Read> Read for Gunzip<R> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        self.0.read(out).map_err(|error| {
            io::Error::new(error.kind(), format!("the gzip data is cut short or damaged ({error})"))
        })
    }
}

/// Decodes into UTF-8, and fails where other decoders would put a replacement character.
struct Transcoder {
    bytes: BufReader<Stream>,
    decoder: Decoder,
    decoded: Cursor<Vec<u8>>,
    state: State,
}

enum State {
    Reading,
    /// Reported only once the good text before it has been read.
    Malformed,
    Ended,
}

impl Transcoder {
    fn new(bytes: Stream, encoding: &'static Encoding) -> Self {
        Self {
            bytes: BufReader::with_capacity(CHUNK_BYTES, bytes),
            decoder: encoding.new_decoder_without_bom_handling(),
            decoded: Cursor::default(),
            state: State::Reading,
        }
    }

    fn decode_more(&mut self) -> io::Result<()> {
        let bytes = self.bytes.fill_buf()?;
        let last = bytes.is_empty();
        let mut text = vec![0; 3 * bytes.len() + 16];
        let (result, read, written) =
            self.decoder.decode_to_utf8_without_replacement(bytes, &mut text, last);
        self.bytes.consume(read);
        text.truncate(written);
        self.decoded = Cursor::new(text);
        self.state = match result {
            DecoderResult::Malformed(..) => State::Malformed,
            DecoderResult::InputEmpty if last => State::Ended,
            _ => State::Reading,
        };
        Ok(())
    }
}

impl Read for Transcoder {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        while self.decoded.fill_buf()?.is_empty() {
            match self.state {
                State::Reading => self.decode_more()?,
                State::Ended => break,
                State::Malformed => {
                    let name = self.decoder.encoding().name();
                    let cause = format!("the text is not valid {name}; check --encoding");
                    return Err(io::Error::other(cause));
                }
            }
        }
        self.decoded.read(out)
    }
}
