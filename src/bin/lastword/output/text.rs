//! Figures and tables for people to read.

use std::fmt::{self, Display};
use std::time::Duration;

use comfy_table::CellAlignment;
use comfy_table::presets::NOTHING;
use indicatif::HumanCount;

pub fn count(number: u64) -> String {
    HumanCount(number).to_string()
}

/// A number and its noun, such as `1 message` or `2,575 messages`.
pub fn counted(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", count(number), if number == 1 { "" } else { "s" })
}

pub fn bytes(number: u64) -> String {
    bytesize::ByteSize(number).display().iec().to_string()
}

/// A length of time in the largest unit that keeps it above one.
pub fn duration(length: Duration) -> String {
    let seconds = length.as_secs_f64();
    let units = [(86_400.0, "d"), (3_600.0, "h"), (60.0, "min"), (1.0, "s")];
    match units.into_iter().find(|(unit, _)| seconds >= *unit) {
        Some((unit, name)) => format!("{} {name}", (seconds / unit * 10.0).round() / 10.0),
        None => format!("{} ms", length.as_millis()),
    }
}

/// Milliseconds since 1970 as an RFC 3339 time.
pub fn time(millis: i64) -> String {
    jiff::Timestamp::from_millisecond(millis).map_or(millis.to_string(), |time| time.to_string())
}

/// Rising numbers, with runs shortened: `0-4, 7, 8`.
pub fn number_ranges(numbers: &[u32]) -> String {
    let runs = numbers.chunk_by(|a, b| a + 1 == *b).flat_map(|run| match run {
        [first, _, .., last] => vec![format!("{first}-{last}")],
        few => few.iter().map(u32::to_string).collect(),
    });
    runs.collect::<Vec<_>>().join(", ")
}

/// Rows in aligned columns under their titles. Columns of figures are aligned to the right.
pub struct TextTable {
    table: comfy_table::Table,
    /// How many of the first columns are aligned to the left whatever they hold.
    name_columns: usize,
}

impl TextTable {
    pub fn new(titles: &[&str]) -> Self {
        let mut table = comfy_table::Table::new();
        table.load_style(NOTHING).set_header(titles);
        table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
        Self { table, name_columns: 0 }
    }

    /// Aligns the first column to the left, even where its names look like figures.
    pub fn names_first(self) -> Self {
        Self { name_columns: 1, ..self }
    }

    /// Cells are printed as they are, so the caller escapes any text that came from a user.
    pub fn row(&mut self, cells: &[&dyn Display]) {
        self.table.add_row(cells);
    }
}

impl Display for TextTable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut table = self.table.clone();
        for column in table.column_iter_mut().skip(self.name_columns) {
            let cells = self.table.column_cells_iter(column.index).flatten();
            if cells.filter_map(|cell| cell.content().chars().next()).all(|c| c.is_ascii_digit()) {
                column.set_cell_alignment(CellAlignment::Right);
            }
        }
        let text = table.trim_fmt();
        let (titles, rows) = text.split_at(text.find('\n').unwrap_or(text.len()));
        write!(f, "{}{rows}", console::style(titles).bold())
    }
}
