//! Messages as `consume`, `table` and `get --json` print them.

use std::borrow::Cow;

use base64::prelude::{BASE64_STANDARD, Engine};
use lastword::Header;

use super::{Row, csv, header_pairs, json};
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
enum OutputFormat {
    /// One JSON object a line
    #[default]
    Jsonl,
    /// Rows under a header, separated by commas
    Csv,
    /// Rows under a header, separated by tabs
    Tsv,
}

#[derive(Clone, Copy, Default, clap::Args)]
pub struct PrintOptions {
    /// How messages are printed
    #[arg(long, value_name = "F", value_enum, default_value_t, ignore_case = true)]
    format: OutputFormat,

    /// In CSV and TSV, do not put ' before a cell that a spreadsheet would run as a formula
    #[arg(long)]
    raw: bool,
}

/// Buffers lines, so that many are printed with one system call.
pub struct Printer {
    rows: Option<csv::RowWriter>,
    buffer: Vec<u8>,
    /// How much to buffer before the first flush, or `None` after it.
    first_flush_bytes: Option<usize>,
}

impl Printer {
    pub fn new(PrintOptions { format, raw }: PrintOptions) -> Self {
        let delimiter = match format {
            OutputFormat::Jsonl => None,
            OutputFormat::Csv => Some(b','),
            OutputFormat::Tsv => Some(b'\t'),
        };
        let mut rows = delimiter.map(|it| csv::RowWriter::new(it, !raw, super::is_terminal()));
        let mut buffer = Vec::new();
        if let Some(rows) = &mut rows {
            rows.row(&mut buffer, COLUMNS.map(Some));
        }
        Self { rows, buffer, first_flush_bytes: Some(FLUSH_BYTES) }
    }

    /// Buffers this much before anything is written.
    pub fn delay_first_flush(&mut self, bytes: usize) {
        self.first_flush_bytes = Some(bytes);
    }

    pub fn has_flushed(&self) -> bool {
        self.first_flush_bytes.is_none()
    }

    pub fn print<'a>(&mut self, message: Row<'a, impl Iterator<Item = Header<'a>>>) -> Result {
        match &mut self.rows {
            None => message.write_json(&mut self.buffer),
            Some(rows) => rows.row(&mut self.buffer, cells(message).iter().map(Option::as_deref)),
        }
        let is_full = self.buffer.len() >= self.first_flush_bytes.unwrap_or(FLUSH_BYTES);
        if is_full { self.flush() } else { Ok(()) }
    }

    /// Returns once all that was printed has left the process.
    pub fn flush(&mut self) -> Result {
        let written = super::write(&self.buffer);
        self.buffer.clear();
        self.first_flush_bytes = None;
        written
    }
}

/// A message's cells, in the order of [`COLUMNS`].
///
/// Import removes the `'` before a formula, so text that really starts that way needs protecting:
/// such a key or value is also given in base64, and such a tag gets a second `'`.
fn cells<'a>(
    message: Row<'a, impl Iterator<Item = Header<'a>>>,
) -> [Option<Cow<'a, str>>; COLUMNS.len()] {
    let looks_escaped = |text: &str| csv::unescape_formula(text) != text;
    let [(key, key_base64), (value, value_base64)] = [message.key, message.value].map(|part| {
        let text = part.and_then(|bytes| str::from_utf8(bytes).ok());
        let encoded = part.filter(|_| text.is_none_or(looks_escaped));
        (text.map(Cow::from), encoded.map(|bytes| Cow::from(BASE64_STANDARD.encode(bytes))))
    });
    let tag = message.tag.filter(|tag| !tag.is_empty());
    [
        Some(message.queue.to_string().into()),
        Some(message.offset.to_string().into()),
        Some(message.timestamp.to_string().into()),
        key,
        value.filter(|value| !value.is_empty()),
        tag.map(|tag| if looks_escaped(tag) { format!("'{tag}").into() } else { tag.into() }),
        header_pairs(message.headers).map(|pairs| json::to_string(&pairs).into()),
        message.expires.map(|millis| millis.to_string().into()),
        Some(message.value.is_none().to_string().into()),
        key_base64,
        value_base64,
    ]
}
