//! Detects the format of an input from its file name and its first line.

use std::path::Path;

use serde::de::IgnoredAny;

use super::source::Source;
use super::{InputFormat, Result};

/// Plain JSON content overrides the name. Its fields later tell if it is kcat's or rpk's.
pub fn format(source: &mut Source, name: Option<&Path>) -> Result<InputFormat> {
    let named = name.and_then(by_name);
    let first = source.find(0, |byte| !byte.is_ascii_whitespace())?;
    let Some(opening @ (b'{' | b'[')) = source.peek(first)? else {
        return Ok(named.unwrap_or(InputFormat::Csv));
    };
    if let Some(table @ (InputFormat::Csv | InputFormat::Tsv)) = named
        && may_be_a_title(source)?
    {
        return Ok(table);
    }
    let document = opening == b'[' || is_document(source, first)?;
    Ok(if document { InputFormat::Json } else { InputFormat::Jsonl })
}

/// Whether the input starts with a bracket that opens no JSON, as in the CSV title `[Prices]`.
pub fn may_be_a_title(source: &mut Source) -> Result<bool> {
    let first = source.find(0, |byte| !byte.is_ascii_whitespace())?;
    let second = source.find(first + 1, |byte| !byte.is_ascii_whitespace())?;
    Ok(match (source.peek(first)?, source.peek(second)?) {
        (Some(b'{'), Some(b'"')) | (Some(b'['), Some(b'{')) => false,
        (opening, _) => matches!(opening, Some(b'{' | b'[')),
    })
}

fn by_name(path: &Path) -> Option<InputFormat> {
    let name = path.file_name()?.to_string_lossy().to_lowercase();
    match name.trim_end_matches(".gz").rsplit_once('.')?.1 {
        "jsonl" | "ndjson" => Some(InputFormat::Jsonl),
        "json" => Some(InputFormat::Json),
        "csv" => Some(InputFormat::Csv),
        "tsv" | "tab" => Some(InputFormat::Tsv),
        _ => None,
    }
}

/// Whether the first object goes on past its line, or that line ends in a bare CR, which only the
/// reader of documents takes as a line end.
fn is_document(source: &mut Source, brace: usize) -> Result<bool> {
    let end = source.find(brace, |byte| matches!(byte, b'\n' | b'\r'))?;
    match serde_json::from_slice::<IgnoredAny>(&source.ahead()[brace..end]) {
        Ok(_) => Ok(source.peek(end)? == Some(b'\r') && source.peek(end + 1)? != Some(b'\n')),
        Err(error) => Ok(error.is_eof()),
    }
}
