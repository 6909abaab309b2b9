//! Which format an input has, going by its name and its first line.

use std::path::Path;

use super::source::Source;
use super::{BadLine, Format};

/// The content decides where it is plainly JSON, and the name otherwise. `kcat`'s lines are told
/// from ours later, by their fields.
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
    let document = opening == b'[' || is_indented(source, first)? || has_bare_cr(source, first)?;
    Ok(if document { Format::Json } else { Format::Jsonl })
}

/// Whether the input does not start as messages in JSON do. A title may start with a bracket too.
pub fn may_be_a_title(source: &mut Source) -> Result<bool, BadLine> {
    let first = source.find(0, |byte| !byte.is_ascii_whitespace())?;
    let second = source.find(first + 1, |byte| !byte.is_ascii_whitespace())?;
    let start = (source.peek(first)?, source.peek(second)?);
    Ok(!matches!(start, (Some(b'{'), Some(b'"')) | (Some(b'['), Some(b'{'))))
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

/// An indented object has its opening brace alone on a line.
fn is_indented(source: &mut Source, brace: usize) -> Result<bool, BadLine> {
    let next = source.find(brace + 1, |byte| !matches!(byte, b' ' | b'\t'))?;
    Ok(matches!(source.peek(next)?, Some(b'\n' | b'\r')))
}

/// Whether objects are parted by CR alone, which only the reader of documents takes as a line end.
fn has_bare_cr(source: &mut Source, brace: usize) -> Result<bool, BadLine> {
    let end = source.find(brace, |byte| matches!(byte, b'\n' | b'\r'))?;
    Ok(source.peek(end)? == Some(b'\r') && source.peek(end + 1)? == Some(b'{'))
}
