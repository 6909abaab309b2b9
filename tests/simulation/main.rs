//! The cluster's own code on a simulated network, disks and clocks.
//!
//! Each simulation runs in a process of its own, on one thread, and replays from its seed.
//! `LASTWORD_SIM_LOG=info` shows the faults and what the nodes log, `debug` adds each request, and
//! `trace` openraft's warnings.

#![allow(clippy::unwrap_used, reason = "a test fails by panicking")]

#[allow(dead_code, unused_imports, reason = "the service uses more of it than the tests do")]
#[path = "../../src/bin/lastword/server/cluster/mod.rs"]
mod cluster;

mod consensus;
mod groups;
mod harness;
mod peers;
mod raft_storage;
mod random;
mod replicas;
mod scenarios;
mod transactions;
