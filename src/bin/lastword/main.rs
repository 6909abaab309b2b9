//! The `lastword` binary, built on the library's public API alone.
//!
//! ```text
//! cli/      the commands: their arguments, their help, and opening the store
//! client/   the HTTP client through which they reach a server
//! server/   the service, and Kafka and HTTP on top of it
//! bench/    the load generator
//! import/   from files and pipes to messages
//! model/    what the operations take and give
//! output/   from messages and figures to standard output and standard error
//! process/  exit statuses, signals and other dealings with the operating system
//! ```
//!
//! A folder imports only those listed below it.

#![allow(clippy::disallowed_methods, reason = "the binary runs on real time only")]

mod bench;
mod cli;
mod client;
mod import;
mod model;
mod output;
mod process;
mod server;

use std::process::ExitCode;

use clap::Parser;

use process::failure::Status;

fn main() -> ExitCode {
    let cli = cli::Cli::parse();
    output::apply_no_color();
    let Err(failure) = cli.run() else { return ExitCode::SUCCESS };
    if failure.status != Status::Done {
        output::eprint(format_args!("error: {failure}"));
    }
    ExitCode::from(failure.status as u8)
}
