//! Parses CSV and TSV.
//!
//! `row` splits one row into cells, `header` finds the header and the delimiter, and `title` tells
//! a title from the header. This file turns the rows below it into messages, through `export` for
//! a file that `consume` wrote.

mod export;
mod header;
mod row;
mod title;

use std::borrow::Cow;
use std::collections::HashSet;

use super::nulls::{NULL_WORDS, Nulls};
use super::source::Source;
use super::{BadLine, EMPTY_KEY, ImportOptions, NOT_UTF8, ParsedMessage, Result, Sink, excerpt};
use crate::output::json;
use header::{HeaderRow, Repeat};
use row::Row;

pub fn read(
    source: &mut Source,
    default_delimiter: u8,
    options: &ImportOptions,
    sink: &mut impl Sink,
) -> Result {
    let Some(header) = header::find(source, default_delimiter, options, sink)? else {
        return Ok(());
    };
    let layout = ColumnLayout::new(&header, options).map_err(|e| BadLine::new(header.line, e))?;
    if matches!(layout, ColumnLayout::KeyAndValue(..)) && header.names.len() > 2 {
        sink.note("only the key and value columns are stored; --key-field keeps whole rows");
    } else if let ColumnLayout::Exported(_) = layout
        && let Some(name) = header.names.iter().find(|name| export::is_extra_column(name))
    {
        let name = excerpt(name);
        sink.note(&format!("columns that consume does not write, such as {name}, are not stored"));
    }
    // A file with no header may be a dump by Kafka's tools, in which `null` is a tombstone.
    let has_header = options.columns.is_empty() || options.header_line.is_some();
    let ambiguous = if has_header { &[][..] } else { &NULL_WORDS };
    let nulls = Nulls::new(options, None, ambiguous);
    let mut row = Row::new(header.dialect);
    let mapper = RowMapper { header, has_header, layout, nulls, options };
    while let length @ 1.. = row.read(source)? {
        let line = source.line();
        if source.is_pipe() && !row.has_line_end && !row.is_blank() {
            return Err(BadLine::missing_line_end(line));
        }
        let message = mapper.read(&row, &mut |warning| sink.warn(line, warning));
        if let Some(message) = message.map_err(|cause| source.error(cause))? {
            sink.push(line, message);
        }
        source.consume(length);
    }
    Ok(())
}

/// Reports a warning about the current row.
type Warn<'a> = &'a mut dyn FnMut(&'static str);

/// Which columns make a message.
enum ColumnLayout {
    KeyAndValue(usize, usize),
    /// The whole row is the value, and a cell is the key. An export has a column for deletes.
    WholeRow {
        key: usize,
        tombstone: Option<usize>,
    },
    Exported(export::ExportColumns),
}

impl ColumnLayout {
    fn new(header: &HeaderRow, options: &ImportOptions) -> Result<Self, String> {
        if let Some(field) = &options.key_field {
            let mut seen = HashSet::new();
            if let Some(name) = header.names.iter().find(|it| !it.is_empty() && !seen.insert(*it)) {
                return Err(header::named_twice(name));
            }
            let tombstone = header.index_of("tombstone").filter(|_| export::is_export(header));
            return Ok(Self::WholeRow { key: header.column(field)?, tombstone });
        }
        if export::is_export(header) {
            return export::ExportColumns::new(header, options).map(Self::Exported);
        }
        Ok(Self::KeyAndValue(header.column("key")?, header.column("value")?))
    }
}

struct RowMapper<'a> {
    header: HeaderRow,
    has_header: bool,
    layout: ColumnLayout,
    nulls: Nulls<'a>,
    options: &'a ImportOptions,
}

impl RowMapper<'_> {
    /// Returns `None` for a row that is blank or repeats the header.
    fn read<'r>(&self, row: &'r Row, warn: Warn) -> Result<Option<ParsedMessage<'r>>, String> {
        if row.is_blank() {
            return Ok(None);
        }
        match self.header.repeat_in(row) {
            None => {}
            // In a file of one column, its name may well be a key too.
            Some(_) if self.header.width() == 1 => {
                warn("may repeat the header; rows like it are stored")
            }
            Some(Repeat::InOrder) => {
                warn("only names the columns; rows like it are skipped");
                return Ok(None);
            }
            Some(Repeat::Reordered) => {
                return Err("this row names the columns in another order; produce each file by \
                            itself, name this line with --header-line if it is the header, or \
                            use JSON Lines if it is data"
                    .to_owned());
            }
        }
        let message = self.message(row, warn)?;
        if message.key.as_deref() == Some(&[]) {
            warn(EMPTY_KEY);
        }
        Ok(Some(message))
    }

    fn message<'r>(&self, row: &'r Row, warn: Warn) -> Result<ParsedMessage<'r>, String> {
        let cells = self.cells(row)?;
        let (key, value) = match self.layout {
            ColumnLayout::Exported(ref columns) => return columns.message(row, &cells, warn),
            ColumnLayout::KeyAndValue(key, value) => {
                let is_tombstone = self.is_tombstone(cells[value], row.is_quoted(value), warn)?;
                (key, (!is_tombstone).then(|| cells[value].as_bytes().into()))
            }
            ColumnLayout::WholeRow { key, tombstone } => {
                let filled = cells.iter().filter(|cell| !cell.is_empty()).count();
                let is_tombstone = match tombstone {
                    Some(index) => export::parse_tombstone(cells[index])?,
                    None => self.options.empty_deletes && filled == 1 && !cells[key].is_empty(),
                };
                (key, (!is_tombstone).then(|| self.object(&cells).into()))
            }
        };
        Ok(ParsedMessage { key: Some(cells[key].as_bytes().into()), value, ..Default::default() })
    }

    /// A word in quotes is always text.
    fn is_tombstone(&self, value: &str, is_quoted: bool, warn: Warn) -> Result<bool, String> {
        if is_quoted {
            return Ok(value.is_empty() && self.options.empty_deletes);
        }
        let is_tombstone = self.nulls.is_tombstone(value.as_bytes())?;
        let may_be_delete = !is_tombstone && self.options.null.is_none() && !self.options.no_null;
        if may_be_delete && NULL_WORDS.contains(&value) {
            warn("has a value that may mean a delete, and is stored as text; see --null");
        } else if may_be_delete && value.is_empty() && !self.has_header {
            warn("has an empty value, and is stored so; if it is a delete, pass --empty-deletes");
        }
        Ok(is_tombstone)
    }

    /// The row's text, one cell for each column.
    fn cells<'r>(&self, row: &'r Row) -> Result<Vec<&'r str>, String> {
        let (found, columns) = (row.len(), self.header.names.len());
        let counts = || format!("the header has {columns} columns and this row has {found}");
        if row.is_wider_than(columns) {
            let (counts, delimiter) = (counts(), char::from(self.header.dialect.delimiter));
            return Err(format!(
                "{counts}; put a cell that contains {delimiter:?} in quotes, or check --delimiter \
                 and --header-line"
            ));
        }
        let needed = match self.layout {
            ColumnLayout::KeyAndValue(key, value) => key.max(value) + 1,
            ColumnLayout::WholeRow { .. } | ColumnLayout::Exported(_) => columns,
        };
        if found < needed && !self.options.short_rows {
            let (counts, start) = (counts(), excerpt(row.cells().next().unwrap_or_default()));
            return Err(format!(
                "{counts}, starting with {start}; pass --short-rows if the missing cells are empty"
            ));
        }
        let cells = row.cells().chain(std::iter::repeat(&[][..])).take(columns);
        cells.map(|cell| str::from_utf8(cell).map_err(|_| NOT_UTF8.to_owned())).collect()
    }

    /// The row as a JSON object of strings. A column with no name appears only where it has text.
    fn object(&self, cells: &[&str]) -> Vec<u8> {
        let columns = self.header.names.iter().zip(cells.iter().copied()).enumerate();
        json::object(columns.filter_map(|(index, (name, cell))| match name.as_str() {
            "" if cell.is_empty() => None,
            "" => Some((Cow::Owned(format!("column {}", index + 1)), cell)),
            name => Some((Cow::Borrowed(name), cell)),
        }))
    }
}
