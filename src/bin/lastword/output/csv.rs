//! Rows of CSV and TSV, quoted as spreadsheets expect.

use std::borrow::Cow;

use super::terminal;

pub struct RowWriter {
    writer: csv_core::Writer,
    /// Whether a cell that a spreadsheet would run as a formula gets a `'` in front.
    escape_formulas: bool,
    for_terminal: bool,
}

impl RowWriter {
    pub fn new(delimiter: u8, escape_formulas: bool, for_terminal: bool) -> Self {
        let writer = csv_core::WriterBuilder::new().delimiter(delimiter).build();
        Self { writer, escape_formulas, for_terminal }
    }

    pub fn row<'a>(&mut self, out: &mut Vec<u8>, cells: impl IntoIterator<Item = Option<&'a str>>) {
        for (index, cell) in cells.into_iter().enumerate() {
            if index > 0 {
                append(out, 2, |room| self.writer.delimiter(room).1);
            }
            match cell {
                None => {}
                // The quotes tell an empty cell from a missing one.
                Some("") => out.extend_from_slice(b"\"\""),
                Some(text) => self.cell(out, text.into()),
            }
        }
        append(out, 3, |room| self.writer.terminator(room).1);
    }

    fn cell(&mut self, out: &mut Vec<u8>, mut text: Cow<'_, str>) {
        if self.escape_formulas && is_formula(&text) {
            text.to_mut().insert(0, '\'');
        }
        if self.for_terminal {
            text = terminal::escape(text.as_bytes(), &[]).into();
        }
        append(out, 2 * text.len() + 1, |room| self.writer.field(text.as_bytes(), room).2);
    }
}

/// Appends what `write` writes. `max_bytes` allows for every quote that it may add.
fn append(out: &mut Vec<u8>, max_bytes: usize, write: impl FnOnce(&mut [u8]) -> usize) {
    let start = out.len();
    out.resize(start + max_bytes, 0);
    let written = write(&mut out[start..]);
    out.truncate(start + written);
}

/// Removes the `'` that was put in front of a formula, if the cell has one.
pub fn unescape_formula(cell: &str) -> &str {
    let guarded = cell.strip_prefix('\'').filter(|rest| is_formula(rest.trim_start_matches('\'')));
    guarded.unwrap_or(cell)
}

/// Whether a spreadsheet would run the text. A signed number starts like a formula, but is safe.
fn is_formula(text: &str) -> bool {
    let is_number = || text.ends_with(|c: char| c.is_ascii_digit()) && text.parse::<f64>().is_ok();
    let starts = ['=', '+', '-', '@', '＝', '＋', '－', '＠'];
    text.starts_with(['\t', '\r']) || (text.trim_start().starts_with(starts) && !is_number())
}

#[cfg(test)]
mod tests {
    use super::RowWriter;

    fn row(escape_formulas: bool, cells: &[&str]) -> String {
        let mut out = Vec::new();
        let mut writer = RowWriter::new(b',', escape_formulas, false);
        writer.row(&mut out, cells.iter().map(|&cell| Some(cell).filter(|cell| !cell.is_empty())));
        String::from_utf8(out).unwrap()
    }

    #[test]
    fn cells_are_quoted_only_where_they_must_be() {
        assert_eq!(row(true, &["007", "", "1,50", "a\"b\n"]), "007,,\"1,50\",\"a\"\"b\n\"\n");
    }

    #[test]
    fn formulas_stay_text_and_numbers_stay_numbers() {
        let cells = ["=A1", " @x", "-1+2", "-inf", "\tx", "-1.5", "a=b"];
        assert_eq!(row(true, &cells), "'=A1,' @x,'-1+2,'-inf,'\tx,-1.5,a=b\n");
        assert_eq!(row(false, &cells), "=A1, @x,-1+2,-inf,\tx,-1.5,a=b\n");
    }
}
