//! The flags that say how the input is read.

use std::num::NonZeroU64;

use encoding_rs::Encoding;

use super::decode;

const ROWS_HEADING: &str = "CSV, TSV and lines of keys and values";

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum InputFormat {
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
    Csv,
    /// A key and a value on each line, with no quoting.
    TextDump,
}

#[derive(Clone, Default, clap::Args)]
#[group(id = "input")]
pub struct ImportOptions {
    /// The input's format [default: by the file's name and content]
    #[arg(long, value_name = "F", ignore_case = true)]
    pub(super) format: Option<InputFormat>,

    /// Key each row or object by this column or field, such as sku or after.id, and store it whole
    #[arg(long, value_name = "NAME")]
    pub(super) key_field: Option<String>,

    /// The text's encoding, such as windows-1252 [default: UTF-8, or UTF-16 after a byte-order
    /// mark]
    #[arg(long, value_name = "NAME", value_parser = decode::parse_encoding)]
    pub(super) encoding: Option<&'static Encoding>,

    /// What stands between cells, or "tab" [default: by the header]
    #[arg(long, value_name = "TEXT", value_parser = delimiter, help_heading = ROWS_HEADING)]
    pub(super) delimiter: Option<String>,

    /// The line that names the columns [default: found among the first lines]
    #[arg(long, value_name = "N", help_heading = ROWS_HEADING)]
    pub(super) header_line: Option<NonZeroU64>,

    /// Name the columns of a file with no header, or rename those of --header-line
    #[arg(long, value_name = "NAMES", value_delimiter = ',', help_heading = ROWS_HEADING)]
    pub(super) columns: Vec<String>,

    /// Read quotation marks as ordinary characters
    #[arg(long, help_heading = ROWS_HEADING)]
    pub(super) no_quotes: bool,

    /// Read the cells that a short row lacks as empty
    #[arg(long, help_heading = ROWS_HEADING)]
    pub(super) short_rows: bool,

    /// Delete the key of a row whose value is empty
    #[arg(long, help_heading = ROWS_HEADING)]
    pub(super) empty_deletes: bool,

    /// Delete the key of a row whose value is this text [default: null, under --format kafka]
    #[arg(long, value_name = "TEXT", conflicts_with = "key_field", help_heading = ROWS_HEADING)]
    pub(super) null: Option<String>,

    /// Store values such as null and NULL as the text that they are
    #[arg(long, conflicts_with = "null", help_heading = ROWS_HEADING)]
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

impl ImportOptions {
    /// Refuses flags that contradict each other.
    pub fn check(&self) -> Result<(), String> {
        let Some(format) = self.format else { return Ok(()) };
        if matches!(format, InputFormat::Kafka | InputFormat::Kcat | InputFormat::Rpk)
            && self.key_field.is_some()
        {
            let name = format!("{format:?}").to_lowercase();
            return Err(format!(
                "--format {name} cannot be used with --key-field: its messages have keys of their \
                 own, and its tombstones have no fields"
            ));
        }
        self.check_for(self.framing(format))
    }

    pub(super) fn framing(&self, format: InputFormat) -> Framing {
        match format {
            InputFormat::Kcat if self.delimiter.is_some() => Framing::TextDump,
            InputFormat::Jsonl | InputFormat::Kcat => Framing::JsonLines,
            InputFormat::Json | InputFormat::Rpk => Framing::JsonDocument,
            InputFormat::Csv | InputFormat::Tsv => Framing::Csv,
            InputFormat::Kafka => Framing::TextDump,
        }
    }

    /// Refuses a flag that would have no effect on input with this framing.
    pub(super) fn check_for(&self, framing: Framing) -> Result<(), String> {
        let csv_flags = [
            ("--header-line", self.header_line.is_some()),
            ("--no-quotes", self.no_quotes),
            ("--short-rows", self.short_rows),
        ];
        let row_flags = [
            ("--empty-deletes", self.empty_deletes),
            ("--delimiter", self.delimiter.is_some()),
            ("--columns", !self.columns.is_empty()),
            ("--null", self.null.is_some()),
            ("--no-null", self.no_null),
        ];
        let (unused, input) = match framing {
            Framing::Csv if self.delimiter.as_ref().is_some_and(|text| text.len() > 1) => {
                return Err("for CSV and TSV, --delimiter is one ASCII character".to_owned());
            }
            Framing::Csv => return Ok(()),
            Framing::TextDump => (csv_flags.to_vec(), "lines of keys and values"),
            Framing::JsonLines | Framing::JsonDocument => {
                ([&row_flags[..], &csv_flags].concat(), "JSON")
            }
        };
        let Some((flag, _)) = unused.iter().find(|(_, is_given)| *is_given) else { return Ok(()) };
        Err(format!(
            "{flag} is for CSV and TSV, and the input is {input}; leave it out, or check --format"
        ))
    }
}
