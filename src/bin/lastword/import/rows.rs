//! From the rows of CSV or TSV to messages.

use std::borrow::Cow;
use std::collections::HashSet;

use super::cells::Row;
use super::header::{self, Header, Repeat};
use super::nulls::{self, Convention, Nulls};
use super::remark::{Remark, Remarks};
use super::source::Source;
use super::{BadLine, Entry, NOT_UTF8, Options, Sink, excerpt, exported};
use crate::output::json;

pub fn read(
    source: &mut Source,
    usual_delimiter: u8,
    options: &Options,
    sink: &mut impl Sink,
) -> Result<(), BadLine> {
    let Some(header) = header::find(source, usual_delimiter, options, sink)? else { return Ok(()) };
    let layout = Layout::of(&header, options).map_err(|e| BadLine::new(header.line, e))?;
    let mut remarks = Remarks::default();
    match layout {
        Layout::KeyAndValue(..) if header.names.len() > 2 => {
            sink.note(
                "only the key and value columns are stored; --key-field keeps whole rows".into(),
            );
        }
        Layout::Exported(_) => {
            if let Some(name) = header.names.iter().find(|name| exported::is_foreign(name)) {
                let name = excerpt(name.as_bytes());
                sink.note(format!(
                    "columns that consume does not write, such as {name}, are not stored"
                ));
            }
        }
        _ => {}
    }
    // Kafka's tools print no header.
    let has_header = options.columns.is_empty() || options.header_line.is_some();
    let ambiguous = if has_header { &[][..] } else { &nulls::WORDS };
    let nulls = Nulls::new(options, Convention::Ambiguous(ambiguous));
    let table = Table { header, has_header, layout, nulls, options };
    let mut row = Row::default();
    while let length @ 1.. = row.split(source, table.header.dialect)? {
        let line = source.line();
        if source.is_stream() && !row.has_line_end() && !row.is_blank() {
            return Err(BadLine::without_end(line));
        }
        let entry = table.read(&row, |remark| remarks.make(remark, line, sink));
        if let Some(entry) = entry.map_err(|cause| source.bad(cause))? {
            sink.entry(line, entry);
        }
        source.consume(length);
    }
    Ok(())
}

/// Which columns make a message.
enum Layout {
    KeyAndValue(usize, usize),
    /// The whole row, under one of its cells. An export also says which rows are deletes.
    Keyed {
        key: usize,
        tombstone: Option<usize>,
    },
    Exported(exported::Columns),
}

impl Layout {
    fn of(header: &Header, options: &Options) -> Result<Self, String> {
        if let Some(field) = &options.key_field {
            let mut seen = HashSet::new();
            if let Some(name) = header.names.iter().find(|it| !it.is_empty() && !seen.insert(*it)) {
                return Err(header::named_twice(name));
            }
            let tombstone = header.place_of("tombstone").filter(|_| exported::is_export(header));
            return Ok(Self::Keyed { key: header.column(field)?, tombstone });
        }
        if exported::is_export(header) {
            return exported::Columns::of(header, options).map(Self::Exported);
        }
        Ok(Self::KeyAndValue(header.column("key")?, header.column("value")?))
    }
}

struct Table<'a> {
    header: Header,
    has_header: bool,
    layout: Layout,
    nulls: Nulls<'a>,
    options: &'a Options,
}

impl Table<'_> {
    /// The row's message, if it is one.
    fn read<'r>(
        &self,
        row: &'r Row,
        mut remark: impl FnMut(Remark),
    ) -> Result<Option<Entry<'r>>, String> {
        if row.is_blank() {
            return Ok(None);
        }
        match self.header.repeat_in(row) {
            None => {}
            // One word alone may well be a key.
            Some(_) if self.header.width() == 1 => remark(Remark::HeaderStored),
            Some(Repeat::InOrder) => {
                remark(Remark::HeaderSkipped);
                return Ok(None);
            }
            Some(Repeat::Reordered) => {
                return Err("this row names the columns in another order; produce each file by \
                            itself, name this line with --header-line if it is the header, or \
                            use JSON Lines if it is data"
                    .to_owned());
            }
        }
        let entry = self.entry(row, &mut remark)?;
        if entry.key.as_deref() == Some(&[]) {
            remark(Remark::EmptyKey);
        }
        Ok(Some(entry))
    }

    fn entry<'r>(&self, row: &'r Row, remark: impl FnMut(Remark)) -> Result<Entry<'r>, String> {
        let cells = self.cells(row)?;
        let (key, value) = match self.layout {
            Layout::Exported(ref columns) => return columns.entry(row, &cells, remark),
            Layout::KeyAndValue(key, value) => {
                let is_tombstone = self.is_tombstone(cells[value], row.is_quoted(value), remark)?;
                (key, (!is_tombstone).then(|| cells[value].as_bytes().into()))
            }
            Layout::Keyed { key, tombstone } => {
                let filled = cells.iter().filter(|cell| !cell.is_empty()).count();
                let is_tombstone = match tombstone {
                    Some(place) => exported::is_true(cells[place])?,
                    None => self.options.empty_deletes && filled == 1 && !cells[key].is_empty(),
                };
                (key, (!is_tombstone).then(|| self.object(&cells).into()))
            }
        };
        Ok(Entry { key: Some(cells[key].as_bytes().into()), value, ..Entry::default() })
    }

    /// A word in quotes is always text.
    fn is_tombstone(
        &self,
        value: &str,
        is_quoted: bool,
        mut remark: impl FnMut(Remark),
    ) -> Result<bool, String> {
        if is_quoted {
            return Ok(value.is_empty() && self.options.empty_deletes);
        }
        let is_tombstone = self.nulls.is_tombstone(value.as_bytes())?;
        if !is_tombstone && self.options.null.is_none() && !self.options.no_null {
            if nulls::WORDS.contains(&value) {
                remark(Remark::NullStored);
            } else if value.is_empty() && !self.has_header {
                remark(Remark::EmptyValueStored);
            }
        }
        Ok(is_tombstone)
    }

    /// The row's text, one cell for each column.
    fn cells<'r>(&self, row: &'r Row) -> Result<Vec<&'r str>, String> {
        let (found, columns) = (row.len(), self.header.names.len());
        let counts = || format!("the header has {columns} columns and this row has {found}");
        if row.is_wider_than(columns) {
            let delimiter = char::from(self.header.dialect.delimiter);
            return Err(format!(
                "{}; put a cell that contains {delimiter:?} in quotes, or check --delimiter and \
                 --header-line",
                counts()
            ));
        }
        let needed = match self.layout {
            Layout::KeyAndValue(key, value) => key.max(value) + 1,
            Layout::Keyed { .. } | Layout::Exported(_) => columns,
        };
        if found < needed && !self.options.short_rows {
            return Err(format!(
                "{}, starting with {}; pass --short-rows if the missing cells are empty",
                counts(),
                excerpt(row.cells().next().unwrap_or_default())
            ));
        }
        let cells = row.cells().chain(std::iter::repeat(&[][..])).take(columns);
        cells.map(|cell| str::from_utf8(cell).map_err(|_| NOT_UTF8.to_owned())).collect()
    }

    /// The row as a JSON object of strings. A column with no name appears only where it has text.
    fn object(&self, cells: &[&str]) -> Vec<u8> {
        let mut object = vec![b'{'];
        for (place, (name, cell)) in self.header.names.iter().zip(cells).enumerate() {
            let name = match name.as_str() {
                "" if cell.is_empty() => continue,
                "" => Cow::Owned(format!("column {}", place + 1)),
                name => Cow::Borrowed(name),
            };
            if object.len() > 1 {
                object.push(b',');
            }
            json::string(&mut object, &name);
            object.push(b':');
            json::string(&mut object, cell);
        }
        object.push(b'}');
        object
    }
}
