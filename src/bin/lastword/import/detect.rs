//! Which format an input has, going by its name and its first line.

use std::path::Path;

use serde::de::IgnoredAny;

use super::source::Source;
use super::{BadLine, Format};

/// The content decides where it is plainly JSON, and the name otherwise. The objects of kcat and
/// rpk are told from ours later, by their fields.
pub fn format(source: &mut Source, name: Option<&Path>) -> Result<Format, BadLine> {
    let named = name.and_then(by_name);
    let first = source.find(0, |byte| !byte.is_ascii_whitespace())?;
    let Some(opening @ (b'{' | b'[')) = source.peek(first)? else {
        return Ok(named.unwrap_or(Format::Csv));
    };
    if let Some(table @ (Format::Csv | Format::Tsv)) = named
        && may_be_a_title(source)?
    {
        return Ok(table);
    }
    let document = opening == b'[' || is_document(source, first)?;
    Ok(if document { Format::Json } else { Format::Jsonl })
}

/// Whether the input starts with a bracket, as a title may, but not as messages in JSON do.
pub fn may_be_a_title(source: &mut Source) -> Result<bool, BadLine> {
    let first = source.find(0, |byte| !byte.is_ascii_whitespace())?;
    let second = source.find(first + 1, |byte| !byte.is_ascii_whitespace())?;
    Ok(match (source.peek(first)?, source.peek(second)?) {
        (Some(b'{'), Some(b'"')) | (Some(b'['), Some(b'{')) => false,
        (opening, _) => matches!(opening, Some(b'{' | b'[')),
    })
}

fn by_name(path: &Path) -> Option<Format> {
    let name = path.file_name()?.to_string_lossy().to_lowercase();
    match name.trim_end_matches(".gz").rsplit_once('.')?.1 {
        "jsonl" | "ndjson" => Some(Format::Jsonl),
        "json" => Some(Format::Json),
        "csv" => Some(Format::Csv),
        "tsv" | "tab" => Some(Format::Tsv),
        _ => None,
    }
}

/// Whether the first object goes on past its line, or that line ends in a bare CR, which only the
/// reader of documents takes as a line end.
fn is_document(source: &mut Source, brace: usize) -> Result<bool, BadLine> {
    let end = source.find(brace, |byte| matches!(byte, b'\n' | b'\r'))?;
    match serde_json::from_slice::<IgnoredAny>(&source.ahead()[brace..end]) {
        Ok(_) => Ok(source.peek(end)? == Some(b'\r') && source.peek(end + 1)? != Some(b'\n')),
        Err(error) => Ok(error.is_eof()),
    }
}
