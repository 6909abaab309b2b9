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
    source: &Source,
    candidate: &Header,
    options: &Options,
    header_here: impl Fn(&mut Source) -> Option<Header>,
) -> Result<bool, BadLine> {
    let Some(field) = &options.key_field else { return Ok(false) };
    let mut below = source_below(source, candidate)?;
    let first_line = below.line();
    let (mut row, mut data_above) = (Row::default(), false);
    while below.line() - first_line < MAX_TITLE_LINES {
        let (length, fits) = match row.split(&mut below, candidate.dialect) {
            Ok(0) => break,
            Ok(length) => (length, !row.is_blank() && candidate.fits(&row, options)),
            // All else that has arrived is inside this cell.
            Err(_) if row.has_open_quote() => break,
            Err(_) => (line_length(&mut below)?, false),
        };
        if let Some(rival) = header_here(&mut below) {
            let verdict = if rival.width() > candidate.names.len() {
                let evidence = Evidence {
                    data_above,
                    fits_candidate: fits,
                    next_fits_candidate: next_fits(&below, &rival, candidate, options)?,
                    next_fits_rival: next_fits(&below, &rival, &rival, options)?,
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
                    return Err(source.bad(format!(
                        "this line and line {} could each be the header; choose with --header-line",
                        rival.line
                    )));
                }
            }
        }
        data_above |= fits;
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
    source: &Source,
    rival: &Header,
    header: &Header,
    options: &Options,
) -> Result<Option<bool>, BadLine> {
    let (mut below, mut row) = (source_below(source, rival)?, Row::default());
    loop {
        match row.split(&mut below, header.dialect) {
            Ok(0) => return Ok(None),
            Ok(length) if row.is_blank() => below.consume(length),
            Ok(_) => return Ok(Some(header.fits(&row, options))),
            Err(_) => return Ok(Some(false)),
        }
    }
}

/// What has arrived after `header`, the next row of `source`.
fn source_below(source: &Source, header: &Header) -> Result<Source, BadLine> {
    let mut below = source.fork();
    below.peek(header.length)?;
    below.consume(header.length);
    Ok(below)
}
