//! From the rows of CSV or TSV to messages.

use std::borrow::Cow;
use std::collections::HashSet;

use super::cells::Row;
use super::header::{self, Header, Repeat};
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
        Layout::KeyedBy(_) if exported::is_export(&header) => {
            remarks.make(Remark::MessagesStoredWhole, header.line, sink);
        }
        _ => {}
    }
    let table = Table { header, layout, options };
    let mut row = Row::default();
    while let length @ 1.. = row.split(source, table.header.dialect)? {
        let line = source.line();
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
    /// The whole row, under the key in this column.
    KeyedBy(usize),
    Exported(exported::Columns),
}

impl Layout {
    fn of(header: &Header, options: &Options) -> Result<Self, String> {
        if let Some(field) = &options.key_field {
            let mut seen = HashSet::new();
            return match header.names.iter().find(|name| !name.is_empty() && !seen.insert(*name)) {
                Some(name) => Err(header::named_twice(name)),
                None => header.column(field).map(Self::KeyedBy),
            };
        }
        if exported::is_export(header) {
            return exported::Columns::of(header, options).map(Self::Exported);
        }
        Ok(Self::KeyAndValue(header.column("key")?, header.column("value")?))
    }
}

struct Table<'a> {
    header: Header,
    layout: Layout,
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
        let (key, value, is_empty) = match self.layout {
            Layout::Exported(ref columns) => return columns.entry(&cells, remark),
            Layout::KeyAndValue(key, value) => {
                (key, cells[value].as_bytes().into(), cells[value].is_empty())
            }
            Layout::KeyedBy(key) => {
                let filled = cells.iter().filter(|cell| !cell.is_empty()).count();
                (key, self.object(&cells).into(), filled == 1 && !cells[key].is_empty())
            }
        };
        Ok(Entry {
            key: Some(cells[key].as_bytes().into()),
            value: (!(is_empty && self.options.empty_deletes)).then_some(value),
            ..Entry::default()
        })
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
            Layout::KeyedBy(_) | Layout::Exported(_) => columns,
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
