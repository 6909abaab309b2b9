//! Tells the header from a title that also contains the name of the key column.
//!
//! The real header is below such a title, and is wider. A data row can look like that too, above
//! all when it is split at the wrong delimiter, so the rows around it must agree.

use super::header::{HeaderRow, MAX_TITLE_LINES};
use super::row::Row;
use crate::import::source::Source;
use crate::import::{BadLine, ImportOptions};

/// Whether `candidate`, the next row of `below`, is only a title. Fails if that is ambiguous.
/// `header_here` returns the next row of a source if it could be a header. This consumes rows, so
/// it runs inside [`Source::look_ahead`].
pub fn is_title(
    below: &mut Source,
    candidate: &HeaderRow,
    options: &ImportOptions,
    header_here: impl Fn(&mut Source) -> Option<HeaderRow>,
) -> Result<bool, BadLine> {
    let Some(field) = &options.key_field else { return Ok(false) };
    below.consume(candidate.length);
    let first_line = below.line();
    let (mut row, mut data_above) = (Row::new(candidate.dialect), false);
    while below.line() - first_line < MAX_TITLE_LINES {
        let (length, fits) = match row.read(below) {
            Ok(0) => break,
            Ok(length) => (length, !row.is_blank() && candidate.fits(&row, options)),
            // The rest of the look-ahead is inside this cell.
            Err(_) if row.has_open_quote() => break,
            Err(_) => (below.line_length()?, false),
        };
        if let Some(other) = header_here(below) {
            let kind = if other.width() > candidate.names.len() {
                let around = RowsAround {
                    data_above,
                    fits_candidate: fits,
                    next_fits_candidate: next_fits(below, &other, candidate, options),
                    next_fits_other: next_fits(below, &other, &other, options),
                };
                around.classify(candidate)
            } else if other.line == first_line && other.index_of(field) == candidate.index_of(field)
            {
                RowKind::Ambiguous
            } else {
                RowKind::Data
            };
            match kind {
                RowKind::Data => {}
                RowKind::Header => return Ok(true),
                RowKind::Ambiguous => {
                    return Err(BadLine::new(
                        candidate.line,
                        format!(
                            "this line and line {} could each be the header; choose with --header-line",
                            other.line
                        ),
                    ));
                }
            }
        }
        data_above |= fits;
        // Once data fits a candidate of several columns, no later row can be the header. It could
        // only make the file ambiguous, and the rows of a pipe are not delayed for that.
        if data_above && candidate.names.len() > 1 && below.is_pipe() {
            break;
        }
        below.consume(length);
    }
    Ok(false)
}

/// The evidence about another row, below the candidate, that could be a wider header.
struct RowsAround {
    /// Whether a row between the two fits the candidate.
    data_above: bool,
    fits_candidate: bool,
    /// Whether the row after the other one fits, or `None` if there is no such row.
    next_fits_candidate: Option<bool>,
    next_fits_other: Option<bool>,
}

enum RowKind {
    Data,
    Header,
    Ambiguous,
}

impl RowsAround {
    fn classify(&self, candidate: &HeaderRow) -> RowKind {
        let has_data_below = self.next_fits_other == Some(true);
        // Nearly any line fits a single column, so that proves little.
        let is_single = candidate.names.len() == 1;
        if self.data_above && !has_data_below {
            RowKind::Data
        } else if self.fits_candidate && !is_single {
            let is_alone = !self.data_above && self.next_fits_candidate == Some(false);
            if is_alone && has_data_below { RowKind::Ambiguous } else { RowKind::Data }
        } else if has_data_below && (!self.data_above || (is_single && !self.fits_candidate)) {
            RowKind::Header
        } else {
            RowKind::Ambiguous
        }
    }
}

/// Whether the first non-blank row after `other` fits `header`. `other` is next in `source`.
fn next_fits(
    source: &mut Source,
    other: &HeaderRow,
    header: &HeaderRow,
    options: &ImportOptions,
) -> Option<bool> {
    source.look_ahead(|below| {
        below.consume(other.length);
        let mut row = Row::new(header.dialect);
        loop {
            match row.read(below) {
                Ok(0) => return None,
                Ok(length) if row.is_blank() => below.consume(length),
                Ok(_) => return Some(header.fits(&row, options)),
                Err(_) => return Some(false),
            }
        }
    })
}
