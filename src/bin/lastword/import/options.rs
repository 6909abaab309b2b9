//! The flags that say how the input is read.

use std::num::NonZeroU64;

use encoding_rs::Encoding;

use super::decode;

const ROWS: &str = "CSV, TSV and lines of keys and values";

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    /// One JSON object a line, as `consume` and `table` print
    Jsonl,
    /// An array of objects, or objects that span lines
    Json,
    /// Rows under a header, separated by commas, semicolons, tabs or bars
    Csv,
    /// Rows under a header, separated by tabs
    Tsv,
    /// The output of Kafka's console consumer, with print.key=true
    Kafka,
    /// The output of `kcat -J`, or with --delimiter that of `kcat -K`
    Kcat,
    /// The output of `rpk topic consume`, in which a message with no value is a tombstone
    Rpk,
}

/// How a format is cut into messages.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Framing {
    JsonLines,
    JsonDocument,
    Table,
    /// A key and a value on each line, with no quoting.
    Delimited,
}

#[derive(Clone, Default, clap::Args)]
#[group(id = "input")]
pub struct Options {
    /// The input's format [default: by the file's name and content]
    #[arg(long, value_name = "F", ignore_case = true)]
    pub(super) format: Option<Format>,

    /// Key each row or object by this column or field, such as sku or after.id, and store it whole
    #[arg(long, value_name = "NAME")]
    pub(super) key_field: Option<String>,

    /// The text's encoding, such as windows-1252 [default: UTF-8 or UTF-16, by the content]
    #[arg(long, value_name = "NAME", value_parser = decode::encoding)]
    pub(super) encoding: Option<&'static Encoding>,

    /// What stands between cells, or "tab" [default: by the header]
    #[arg(long, value_name = "TEXT", value_parser = delimiter, help_heading = ROWS)]
    pub(super) delimiter: Option<String>,

    /// The line that names the columns [default: found among the first lines]
    #[arg(long, value_name = "N", help_heading = ROWS)]
    pub(super) header_line: Option<NonZeroU64>,

    /// Name the columns of a file with no header, or rename those of --header-line
    #[arg(long, value_name = "NAMES", value_delimiter = ',', help_heading = ROWS)]
    pub(super) columns: Vec<String>,

    /// Read quotation marks as ordinary characters
    #[arg(long, help_heading = ROWS)]
    pub(super) no_quotes: bool,

    /// Read the cells that a short row lacks as empty
    #[arg(long, help_heading = ROWS)]
    pub(super) short_rows: bool,

    /// Delete the key of a row whose value is empty
    #[arg(long, help_heading = ROWS)]
    pub(super) empty_deletes: bool,

    /// Delete the key of a row whose value is this text [default: null, under --format kafka]
    #[arg(long, value_name = "TEXT", conflicts_with = "key_field", help_heading = ROWS)]
    pub(super) null: Option<String>,

    /// Store values such as null and NULL as the text that they are
    #[arg(long, conflicts_with = "null", help_heading = ROWS)]
    pub(super) no_null: bool,
}

fn delimiter(text: &str) -> Result<String, String> {
    match text {
        "tab" | "\\t" => Ok("\t".to_owned()),
        _ if text.is_empty() || text.contains(['"', '\r', '\n']) => {
            Err("expected \"tab\", or text with no quotation mark or line end".to_owned())
        }
        _ => Ok(text.to_owned()),
    }
}

impl Options {
    /// Refuses flags that contradict each other.
    pub fn check(&self) -> Result<(), String> {
        let Some(format) = self.format else { return Ok(()) };
        if matches!(format, Format::Kafka | Format::Kcat | Format::Rpk) && self.key_field.is_some()
        {
            let name = format!("{format:?}").to_lowercase();
            return Err(format!(
                "--format {name} cannot be used with --key-field: its messages have keys of their \
                 own, and its tombstones have no fields"
            ));
        }
        self.check_for(self.framing(format))
    }

    pub(super) fn framing(&self, format: Format) -> Framing {
        match format {
            Format::Kcat if self.delimiter.is_some() => Framing::Delimited,
            Format::Jsonl | Format::Kcat => Framing::JsonLines,
            Format::Json | Format::Rpk => Framing::JsonDocument,
            Format::Csv | Format::Tsv => Framing::Table,
            Format::Kafka => Framing::Delimited,
        }
    }

    /// Refuses a flag that would have no effect on such input.
    pub(super) fn check_for(&self, framing: Framing) -> Result<(), String> {
        let for_tables = [
            ("--header-line", self.header_line.is_some()),
            ("--no-quotes", self.no_quotes),
            ("--short-rows", self.short_rows),
        ];
        let for_rows = [
            ("--empty-deletes", self.empty_deletes),
            ("--delimiter", self.delimiter.is_some()),
            ("--columns", !self.columns.is_empty()),
            ("--null", self.null.is_some()),
            ("--no-null", self.no_null),
        ];
        let (unused, input) = match framing {
            Framing::Table if self.delimiter.as_ref().is_some_and(|text| text.len() > 1) => {
                return Err("for CSV and TSV, --delimiter is one ASCII character".to_owned());
            }
            Framing::Table => return Ok(()),
            Framing::Delimited => (for_tables.to_vec(), "lines of keys and values"),
            Framing::JsonLines | Framing::JsonDocument => {
                ([&for_rows[..], &for_tables].concat(), "JSON")
            }
        };
        unused.iter().find(|(_, is_given)| *is_given).map_or(Ok(()), |(flag, _)| {
            Err(format!(
                "{flag} is for CSV and TSV, and the input is {input}; leave it out, or check \
                 --format"
            ))
        })
    }
}
