//! Rows of CSV and TSV, quoted as spreadsheets expect.

use std::borrow::Cow;

use super::terminal;

#[derive(Clone, Copy)]
pub struct Writer {
    pub delimiter: u8,
    /// Whether a cell that a spreadsheet would run is marked as text.
    pub guard_formulas: bool,
    pub for_terminal: bool,
}

impl Writer {
    /// A missing cell is left bare, and an empty one is quoted.
    pub fn row<'a>(self, out: &mut Vec<u8>, cells: impl IntoIterator<Item = Option<&'a str>>) {
        for (place, cell) in cells.into_iter().enumerate() {
            if place > 0 {
                out.push(self.delimiter);
            }
            cell.inspect(|text| self.cell(out, text));
        }
        out.push(b'\n');
    }

    fn cell(self, out: &mut Vec<u8>, text: &str) {
        let mut text = Cow::Borrowed(text);
        if self.guard_formulas && is_formula(&text) {
            text.to_mut().insert(0, '\'');
        }
        if self.for_terminal {
            text = terminal::escape(text.as_bytes(), &[]).into();
        }
        let is_special = |byte| byte == self.delimiter || b"\"\r\n".contains(&byte);
        if text.is_empty() || text.bytes().any(is_special) {
            text = format!("\"{}\"", text.replace('"', "\"\"")).into();
        }
        out.extend_from_slice(text.as_bytes());
    }
}

/// A cell without the mark that keeps a spreadsheet from running it, if it has one.
pub fn unguard(cell: &str) -> &str {
    let guarded = cell.strip_prefix('\'').filter(|rest| is_formula(rest.trim_start_matches('\'')));
    guarded.unwrap_or(cell)
}

/// A signed number starts like a formula, but is only ever a number.
fn is_formula(text: &str) -> bool {
    let is_number = || text.ends_with(|c: char| c.is_ascii_digit()) && text.parse::<f64>().is_ok();
    let starts = ['=', '+', '-', '@', '＝', '＋', '－', '＠'];
    text.starts_with(['\t', '\r']) || (text.trim_start().starts_with(starts) && !is_number())
}

#[cfg(test)]
mod tests {
    use super::Writer;

    fn row(guard_formulas: bool, cells: &[&str]) -> String {
        let mut out = Vec::new();
        let writer = Writer { delimiter: b',', guard_formulas, for_terminal: false };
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
