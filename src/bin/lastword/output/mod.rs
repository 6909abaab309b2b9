//! Writes results to standard output, and everything else to standard error.
//!
//! `messages` prints each `row`, through `json` or `csv`. `text` and `progress` are for people,
//! `warnings` prints the engine's events for a command, `log` does so for the server, and `terminal`
//! escapes what a terminal would act on.

mod csv;
pub mod json;
pub mod log;
mod messages;
pub mod progress;
mod row;
pub mod terminal;
pub mod text;
mod warnings;

use std::fmt::Display;
use std::io::{self, ErrorKind, IsTerminal, Write};

use crate::process::failure::{Failure, Result, Status};
pub use csv::unescape_formula;
pub use messages::{COLUMNS, PrintOptions, Printer};
pub use row::{Row, header_pairs, write_key, write_value};
pub use warnings::show_engine_warnings;

/// Prints a line of the result.
pub fn print(line: impl Display) -> Result {
    write(format!("{line}\n").as_bytes())
}

/// Prints a value as one line of JSON.
pub fn print_json(value: &impl serde::Serialize) -> Result {
    print(json::to_string(value))
}

/// Writes to standard output, and returns once the bytes have left the process.
pub fn write(bytes: &[u8]) -> Result {
    let mut stdout = io::stdout().lock();
    stdout.write_all(bytes).and_then(|()| stdout.flush()).map_err(|error| match error.kind() {
        // The reader has closed the pipe, as `head` does. That ends a command quietly.
        ErrorKind::BrokenPipe => Failure::new(Status::Done, "standard output was closed"),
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

pub fn warn(line: impl Display) {
    eprint(format_args!("warning: {line}"));
}

/// Prints a line on standard error. It is escaped, since it may quote a user's bytes.
pub fn eprint(line: impl Display) {
    let line = terminal::escape(line.to_string().as_bytes(), &['\n']);
    // There is nowhere left to report this failure.
    let _ = writeln!(io::stderr(), "{line}");
}
