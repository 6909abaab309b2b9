//! Finds the header of a CSV or TSV file, and from it the delimiter.

use std::mem;

use super::row::{Dialect, Row};
use crate::import::source::Source;
use crate::import::{
    BadLine, DUMP_FORMATS, ImportOptions, NOT_UTF8, Result, Sink, excerpt, find_name, list_names,
    same_name,
};

/// How many lines of titles and notes may stand above the header.
pub const MAX_TITLE_LINES: u64 = 30;

const DELIMITERS: [u8; 4] = [b',', b';', b'\t', b'|'];

pub struct HeaderRow {
    pub line: u64,
    pub dialect: Dialect,
    /// Trimmed, and without the unnamed columns at the end.
    pub names: Vec<String>,
    /// The names that the file has, where `--columns` replaced them.
    original_names: Option<Vec<String>>,
    /// Its length in the source, in bytes.
    pub length: usize,
}

/// How a row repeats the names of the columns, as happens where files were concatenated.
pub enum Repeat {
    InOrder,
    Reordered,
}

impl HeaderRow {
    pub fn width(&self) -> usize {
        self.names.iter().filter(|name| !name.is_empty()).count()
    }

    pub fn index_of(&self, wanted: &str) -> Option<usize> {
        self.names.iter().position(|name| same_name(name, wanted))
    }

    pub fn column(&self, wanted: &str) -> Result<usize, String> {
        self.optional_column(wanted)?
            .ok_or_else(|| format!("no column is named {wanted:?}; choose one with --key-field"))
    }

    pub fn optional_column(&self, wanted: &str) -> Result<Option<usize>, String> {
        find_name(self.names.iter().map(String::as_str), wanted, named_twice)
    }

    pub fn repeat_in(&self, row: &Row) -> Option<Repeat> {
        let names = self.original_names.as_ref().unwrap_or(&self.names);
        let same =
            |cell: &[u8], name: &String| cell.trim_ascii().eq_ignore_ascii_case(name.as_bytes());
        let is_name =
            |cell: &[u8]| cell.trim_ascii().is_empty() || names.iter().any(|name| same(cell, name));
        let is_cell = |name| row.cells().any(|cell| same(cell, name));
        if !row.cells().all(is_name) || !names.iter().all(is_cell) {
            return None;
        }
        let in_order = row.cells().zip(names).all(|(cell, name)| same(cell, name));
        Some(if in_order { Repeat::InOrder } else { Repeat::Reordered })
    }
}

pub fn named_twice(name: &str) -> String {
    format!(
        "more than one column is named {name:?}; rename them, in the file or with \
         --header-line and --columns"
    )
}

/// Consumes the input through its header. Returns `None` if the input is blank.
pub fn find(
    source: &mut Source,
    default_delimiter: u8,
    options: &ImportOptions,
    sink: &mut impl Sink,
) -> Result<Option<HeaderRow>> {
    let given = options.delimiter.as_ref().and_then(|text| text.bytes().next());
    let mut delimiters = match (given, declared_delimiter(source)?) {
        (Some(delimiter), _) | (None, Some(delimiter)) => vec![delimiter],
        _ => DELIMITERS.to_vec(),
    };
    delimiters.sort_by_key(|&delimiter| delimiter != default_delimiter);
    let wanted = options.key_field.as_deref().map_or(vec!["key", "value"], |field| vec![field]);
    let search = HeaderSearch { options, wanted, delimiters };
    let header = match options.header_line {
        None if options.columns.is_empty() => search.by_names(source, sink)?,
        None => search.at_line(source, 1)?.map(|first| HeaderRow { length: 0, ..first }),
        Some(line) => Some(search.at_line(source, line.get())?.ok_or_else(|| {
            source.error(format!("the input ends before the header at --header-line {line}"))
        })?),
    };
    let Some(mut header) = header else { return Ok(None) };
    if !options.columns.is_empty() {
        let names = options.columns.iter().map(|name| name.trim().to_owned()).collect();
        let first_row = mem::replace(&mut header.names, names);
        header.original_names = options.header_line.map(|_| first_row);
    } else if str::from_utf8(&source.ahead()[..header.length]).is_err() {
        return Err(source.error(NOT_UTF8));
    }
    source.consume(header.length);
    Ok(Some(header))
}

/// Consumes a first line such as `sep=;`, by which Excel is told the delimiter.
fn declared_delimiter(source: &mut Source) -> Result<Option<u8>> {
    let length = source.line_length()?;
    let line = source.ahead()[..length].to_ascii_lowercase();
    match line.strip_prefix(b"\"").unwrap_or(&line) {
        [b's', b'e', b'p', b'=', delimiter, rest @ ..]
            if !b"\"\r\n".contains(delimiter)
                && rest.iter().all(|byte| byte == delimiter || b"\" \r\n".contains(byte)) =>
        {
            source.consume(length);
            Ok(Some(*delimiter))
        }
        _ => Ok(None),
    }
}

pub struct HeaderSearch<'a> {
    pub options: &'a ImportOptions,
    /// The columns that a header must name.
    wanted: Vec<&'a str>,
    /// The likeliest first.
    delimiters: Vec<u8>,
}

impl HeaderSearch<'_> {
    fn is_header(&self, row: &HeaderRow) -> bool {
        self.wanted.iter().all(|name| row.index_of(name).is_some())
    }

    /// The first row from `line` on that is not blank, split at the delimiter that fits it best.
    fn at_line(&self, source: &mut Source, line: u64) -> Result<Option<HeaderRow>> {
        while let length @ 1.. = source.line_length()? {
            if source.line() >= line && !source.ahead()[..length].trim_ascii().is_empty() {
                let mut splits = self.splits(source);
                let fit = |row: &HeaderRow| {
                    let cells = row.names.len();
                    (self.is_header(row), cells == self.options.columns.len(), cells)
                };
                let best = splits.iter().map(fit).max();
                splits.retain(|row| Some(fit(row)) == best);
                match unambiguous(splits)? {
                    _ if best.is_some_and(|(.., cells)| cells == 0) => {}
                    Some(row) => return Ok(Some(row)),
                    None => return self.split_at(source, self.delimiters[0]).map(Some),
                }
            }
            source.consume(length);
        }
        Ok(None)
    }

    /// The first row that names the wanted columns and is no title.
    fn by_names(&self, source: &mut Source, sink: &mut impl Sink) -> Result<Option<HeaderRow>> {
        let first = source.look_ahead(|ahead| self.at_line(ahead, 1)).ok().flatten();
        let mut title = None;
        while let length @ 1.. = source.line_length()? {
            let line = source.ahead()[..length].trim_ascii();
            let numbered_excerpt = (!line.is_empty()).then(|| (source.line(), excerpt(line)));
            let is_json = line.starts_with(b"{\"");
            if numbered_excerpt.is_some()
                && let Some(header) = self.header_here(source)?
                && !source.look_ahead(|below| self.is_title(below, &header))?
            {
                if title.is_some() {
                    let line = header.line;
                    sink.note(&format!("the header is on line {line}; lines above it are skipped"));
                }
                return Ok(Some(header));
            }
            title = title.or(numbered_excerpt);
            if is_json || title.as_ref().is_some_and(|t| source.line() - t.0 >= MAX_TITLE_LINES) {
                break;
            }
            source.consume(length);
        }
        title.map_or(Ok(None), |(line, text)| Err(BadLine::new(line, self.not_found(&text, first))))
    }

    fn not_found(&self, first_line: &str, first_row: Option<HeaderRow>) -> String {
        let wanted: Vec<_> = self.wanted.iter().map(|name| format!("{name:?}")).collect();
        let wanted = wanted.join(" and ");
        let has_wanted = |row: &HeaderRow| self.wanted.iter().any(|it| row.index_of(it).is_some());
        let Some(row) = first_row.filter(|row| row.width() > 1 || has_wanted(row)) else {
            return format!(
                "{first_line} is not a JSON object, and no header below it names {wanted}; \
                 see --format, --delimiter and --key-field. {DUMP_FORMATS}"
            );
        };
        let names = list_names(row.names.iter().map(String::as_str));
        format!(
            "no header names {wanted}; the first row has {names}. Pass --key-field NAME to choose \
             the key's column, or --columns key,value if there is no header. {DUMP_FORMATS}"
        )
    }

    /// The next row, if under some delimiter it names the wanted columns.
    pub fn header_here(&self, source: &mut Source) -> Result<Option<HeaderRow>> {
        unambiguous(self.splits(source).into_iter().filter(|row| self.is_header(row)))
    }

    /// The next row, split at each delimiter under which its quotes are valid.
    fn splits(&self, source: &mut Source) -> Vec<HeaderRow> {
        self.delimiters.iter().filter_map(|&each| self.split_at(source, each).ok()).collect()
    }

    fn split_at(&self, source: &mut Source, delimiter: u8) -> Result<HeaderRow> {
        let mut dialect = Dialect { delimiter, quotes: !self.options.no_quotes, spaced: false };
        let mut row = Row::new(dialect);
        let mut length = row.read(source)?;
        if is_spaced(&row) {
            dialect.spaced = true;
            row = Row::new(dialect);
            length = row.read(source)?;
        }
        let name = |cell| String::from_utf8_lossy(cell).trim().to_owned();
        let mut names: Vec<_> = row.cells().map(name).collect();
        while names.pop_if(|name| name.is_empty()).is_some() {}
        Ok(HeaderRow { line: source.line(), dialect, names, original_names: None, length })
    }
}

/// The first way to split a row. Fails if another way gives different names.
fn unambiguous(splits: impl IntoIterator<Item = HeaderRow>) -> Result<Option<HeaderRow>> {
    let mut splits = splits.into_iter();
    let Some(first) = splits.next() else { return Ok(None) };
    let Some(other) = splits.find(|other| other.names != first.names) else {
        return Ok(Some(first));
    };
    let [a, b] = [&first, &other].map(|row| char::from(row.dialect.delimiter));
    let cause = format!("the row can be split at {a:?} or at {b:?}; choose with --delimiter");
    Err(BadLine::new(first.line, cause))
}

/// Whether the row is typed as `a, b, c`: one space after each delimiter, and no other padding.
fn is_spaced(row: &Row) -> bool {
    let padded_by = |cell: &[u8], spaces| cell.len() == cell.trim_ascii().len() + spaces;
    let mut cells = row.cells();
    row.len() > 1
        && cells.next().is_some_and(|first| padded_by(first, 0))
        && cells.all(|cell| cell.starts_with(b" ") && padded_by(cell, 1))
}
