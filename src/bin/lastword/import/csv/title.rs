//! Tells the header from a title that also contains the name of the key column.
//!
//! The real header is below such a title, and is wider. A data row can look like that too, above
//! all when it is split at the wrong delimiter, so the rows around it must agree.

use super::header::{HeaderRow, HeaderSearch, MAX_TITLE_LINES};
use super::row::Row;
use crate::import::source::Source;
use crate::import::{BadLine, Result};

impl HeaderSearch<'_> {
    /// Whether `candidate`, the next row of `below`, is only a title. Fails if that is ambiguous.
    /// This consumes rows, so it runs inside [`Source::look_ahead`].
    pub fn is_title(&self, below: &mut Source, candidate: &HeaderRow) -> Result<bool> {
        let Some(field) = &self.options.key_field else { return Ok(false) };
        below.consume(candidate.length);
        let first_line = below.line();
        // Nearly any line fits a single column, so that proves little.
        let is_single = candidate.names.len() == 1;
        // `data_above` is whether a row between the candidate and this one fits the candidate.
        let (mut row, mut data_above) = (Row::new(candidate.dialect), false);
        while below.line() - first_line < MAX_TITLE_LINES {
            let (length, fits) = match row.read(below) {
                Ok(0) => break,
                Ok(length) => (length, !row.is_blank() && self.fits(&row, candidate)),
                // The rest of the look-ahead is inside this cell.
                Err(_) if row.has_open_quote => break,
                Err(_) => (below.line_length()?, false),
            };
            if let Ok(Some(other)) = self.header_here(below) {
                let is_ambiguous = if other.width() > candidate.names.len() {
                    let data_below = self.next_fits(below, &other, &other) == Some(true);
                    if fits && !is_single {
                        // It is data, unless it is the only row that fits the candidate.
                        let next_fits = self.next_fits(below, &other, candidate);
                        data_below && !data_above && next_fits == Some(false)
                    } else if data_below && (!data_above || (is_single && !fits)) {
                        return Ok(true);
                    } else {
                        // It is data only if the candidate has rows under it and this row has none.
                        !data_above || data_below
                    }
                } else {
                    other.line == first_line && other.index_of(field) == candidate.index_of(field)
                };
                if is_ambiguous {
                    let (line, remedy) = (other.line, "choose with --header-line");
                    let cause = format!("this line and line {line} could each be the header");
                    return Err(BadLine::new(candidate.line, format!("{cause}; {remedy}")));
                }
            }
            data_above |= fits;
            // Once data fits a candidate of several columns, no later row can be the header. It
            // could only make the file ambiguous, and the rows of a pipe are not delayed for that.
            if data_above && candidate.names.len() > 1 && below.is_pipe() {
                break;
            }
            below.consume(length);
        }
        Ok(false)
    }

    /// Whether the first non-blank row after `other` fits `header`. `other` is next in `below`.
    fn next_fits(&self, below: &mut Source, other: &HeaderRow, header: &HeaderRow) -> Option<bool> {
        below.look_ahead(|below| {
            below.consume(other.length);
            let mut row = Row::new(header.dialect);
            loop {
                match row.read(below) {
                    Ok(0) => return None,
                    Ok(length) if row.is_blank() => below.consume(length),
                    read => return Some(read.is_ok() && self.fits(&row, header)),
                }
            }
        })
    }

    /// Whether the row has the shape of data under the header. A row that the delimiter does not
    /// split never has, even with `--short-rows`.
    fn fits(&self, row: &Row, header: &HeaderRow) -> bool {
        let columns = header.names.len();
        let min_cells = if self.options.short_rows { columns.min(2) } else { columns };
        row.len() >= min_cells && !row.is_wider_than(columns)
    }
}
