//! `lastword serve --http`, through the real binary on a free loopback port.
//!
//! The client is ureq, and a bare socket where a test must misbehave. `tests/http` has the checks
//! that need curl or Python.

mod admin;
mod browsers;
pub mod client;
mod conditions;
mod consume;
mod errors;
mod keys;
mod limits;
mod memory;
mod messages;
mod ranges;
mod server;
pub mod socket;
mod transactions;
mod watch;
mod watcher;

use serde_json::{Value, json};

use crate::cli::harness::{Shell, Table, assert_has, history, lines, replay};
use client::{Client, Reply, escape};
use server::Server;
use socket::Socket;

const MIB: usize = 1 << 20;

/// One field of each row, as text.
fn column(rows: &[Value], field: &str) -> Vec<String> {
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    rows.iter().map(|row| text(&row[field])).collect()
}

fn offsets(rows: &[Value]) -> Vec<u64> {
    rows.iter().map(|row| row["offset"].as_u64().unwrap()).collect()
}
