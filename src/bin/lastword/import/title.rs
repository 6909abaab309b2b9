//! Tells a header from a title that holds the name of the key's column too.
//!
//! Under such a title comes the real header, which is wider. But a row of data can pass for that
//! too, most easily when it is split at the wrong delimiter, so the rows around it must agree.

use super::cells::Row;
use super::header::{Header, MAX_TITLE_LINES, line_length};
use super::source::Source;
use super::{BadLine, Options};

/// Whether `candidate`, the next row of `source`, is only a title. Fails where that is in doubt.
/// `header_here` reads a source's next row as a header, if it can be one.
pub fn is_title(
    source: &mut Source,
    candidate: &Header,
    options: &Options,
    header_here: impl Fn(&mut Source) -> Option<Header>,
) -> Result<bool, BadLine> {
    let Some(field) = &options.key_field else { return Ok(false) };
    source.look_ahead(|below| {
        below.consume(candidate.length);
        has_header_below(below, candidate, field, options, header_here)
    })
}

fn has_header_below(
    below: &mut Source,
    candidate: &Header,
    field: &str,
    options: &Options,
    header_here: impl Fn(&mut Source) -> Option<Header>,
) -> Result<bool, BadLine> {
    let first_line = below.line();
    let (mut row, mut data_above) = (Row::default(), false);
    while below.line() - first_line < MAX_TITLE_LINES {
        let (length, fits) = match row.split(below, candidate.dialect) {
            Ok(0) => break,
            Ok(length) => (length, !row.is_blank() && candidate.fits(&row, options)),
            // All else in sight is inside this cell.
            Err(_) if row.has_open_quote() => break,
            Err(_) => (line_length(below)?, false),
        };
        if let Some(rival) = header_here(below) {
            let verdict = if rival.width() > candidate.names.len() {
                let evidence = Evidence {
                    data_above,
                    fits_candidate: fits,
                    next_fits_candidate: next_fits(below, &rival, candidate, options),
                    next_fits_rival: next_fits(below, &rival, &rival, options),
                };
                evidence.verdict(candidate)
            } else if rival.line == first_line && rival.place_of(field) == candidate.place_of(field)
            {
                Verdict::Doubt
            } else {
                Verdict::Data
            };
            match verdict {
                Verdict::Data => {}
                Verdict::Header => return Ok(true),
                Verdict::Doubt => {
                    return Err(BadLine::new(
                        candidate.line,
                        format!(
                            "this line and line {} could each be the header; choose with --header-line",
                            rival.line
                        ),
                    ));
                }
            }
        }
        data_above |= fits;
        // Below data that fits several columns, no rival can be the header. It can only raise a
        // doubt, and a stream does not wait for that: its rows are judged as they come.
        if data_above && candidate.names.len() > 1 && below.is_stream() {
            break;
        }
        below.consume(length);
    }
    Ok(false)
}

/// What is known of a rival: a row below the candidate that can be read as a wider header.
struct Evidence {
    /// Whether a row between the two fits the candidate.
    data_above: bool,
    fits_candidate: bool,
    /// Whether the row after the rival fits, or `None` if there is none.
    next_fits_candidate: Option<bool>,
    next_fits_rival: Option<bool>,
}

/// What the rival is.
enum Verdict {
    Data,
    Header,
    Doubt,
}

impl Evidence {
    fn verdict(&self, candidate: &Header) -> Verdict {
        let heads_rows = self.next_fits_rival == Some(true);
        // Nearly any line fits a single column, so that proves little.
        let is_single = candidate.names.len() == 1;
        if self.data_above && !heads_rows {
            Verdict::Data
        } else if self.fits_candidate && !is_single {
            let is_alone = !self.data_above && self.next_fits_candidate == Some(false);
            if is_alone && heads_rows { Verdict::Doubt } else { Verdict::Data }
        } else if heads_rows && (!self.data_above || (is_single && !self.fits_candidate)) {
            Verdict::Header
        } else {
            Verdict::Doubt
        }
    }
}

/// Whether the first row with anything in it after `rival`, the next of `source`, fits `header`.
fn next_fits(
    source: &mut Source,
    rival: &Header,
    header: &Header,
    options: &Options,
) -> Option<bool> {
    source.look_ahead(|below| {
        below.consume(rival.length);
        let mut row = Row::default();
        loop {
            match row.split(below, header.dialect) {
                Ok(0) => return None,
                Ok(length) if row.is_blank() => below.consume(length),
                Ok(_) => return Some(header.fits(&row, options)),
                Err(_) => return Some(false),
            }
        }
    })
}
