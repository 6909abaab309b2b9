//! The command line, through the real binary.

mod consume;
mod doubtful_input;
mod dumps;
mod files;
mod groups;
pub mod harness;
mod keys;
mod killed_writer;
mod looking;
mod manual;
#[cfg(unix)]
mod placement;
mod processes;
mod produce;
mod ranges;
mod repair;
mod shell;
#[cfg(target_os = "linux")]
mod terminal;
mod topics;
