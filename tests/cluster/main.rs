//! Clusters of real processes on loopback: one binary, with a module for each area.
//!
//! `nodes` starts, stops and observes them. A test that fails prints the end of each node's log, and
//! `LASTWORD_TEST_LOG=debug` makes those longer.

#![cfg(all(feature = "cli", unix))]
#![allow(clippy::unwrap_used, reason = "a test fails by panicking, in its helpers too")]

#[allow(dead_code, reason = "it is shared with tests/it")]
#[path = "../it/http/client.rs"]
mod client;
#[allow(dead_code, reason = "it is shared with tests/it")]
#[path = "../it/cli/harness.rs"]
mod harness;
#[allow(unused, reason = "it is shared with tests/it")]
#[path = "../it/cli/modes.rs"]
mod modes;
mod nodes;
#[path = "../it/http/watcher.rs"]
mod watcher;

mod administration;
mod backup;
mod failures;
mod groups;
mod kafka;
mod load;
mod members;
mod reads;
mod refusals;
mod stored;
mod users;
mod writes;

use serde_json::{Value, json};

use harness::{Table, assert_has, lines, replay};
use nodes::{Cluster, eventually, items};
