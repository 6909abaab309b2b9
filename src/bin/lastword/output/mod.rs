//! Results on standard output, and everything else on standard error.

mod csv;
pub mod json;
mod messages;
pub mod progress;
pub mod terminal;
pub mod text;
mod warnings;

use std::fmt::Display;
use std::io::{self, ErrorKind, IsTerminal, Write};

use crate::process::failure::{Failure, Result};
pub use csv::unguard;
pub use messages::{COLUMNS, Printer, Style};
pub use warnings::show_engine_warnings;

/// Prints a line of the result.
pub fn say(line: impl Display) -> Result {
    write(format!("{line}\n").as_bytes())
}

/// Writes to standard output, and returns once the bytes have left the process.
pub fn write(bytes: &[u8]) -> Result {
    let mut stdout = io::stdout().lock();
    stdout.write_all(bytes).and_then(|()| stdout.flush()).map_err(|error| match error.kind() {
        ErrorKind::BrokenPipe => Failure::closed_pipe(),
        _ => Failure::other(format!("cannot write to standard output: {error}")),
    })
}

/// `NO_COLOR` overrules even a variable that forces colour.
pub fn apply_no_color() {
    if std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty()) {
        console::set_colors_enabled(false);
        console::set_colors_enabled_stderr(false);
    }
}

pub fn is_terminal() -> bool {
    io::stdout().is_terminal()
}

/// Prints a line on standard error, which may quote users' bytes.
pub fn tell(line: impl Display) {
    let line = terminal::escape(line.to_string().as_bytes(), &['\n']);
    // With standard error gone there is nobody left to tell.
    let _ = writeln!(io::stderr(), "{line}");
}
