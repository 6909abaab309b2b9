//! The command line, through the real binary. Most tests run in each of the three `modes`.

#[cfg(unix)]
mod afar;
#[cfg(unix)]
mod alike;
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
mod members;
#[cfg(unix)]
mod mocks;
pub mod modes;
#[cfg(unix)]
mod placement;
mod processes;
mod produce;
mod ranges;
mod repair;
#[cfg(unix)]
mod served;
mod shell;
#[cfg(target_os = "linux")]
mod terminal;
mod topics;
