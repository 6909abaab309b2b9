//! The integration tests: one binary, with a module for each area.

#![allow(clippy::unwrap_used, reason = "a test fails by panicking, in its helpers too")]

mod api;
mod append;
mod architecture;
#[cfg(feature = "cli")]
mod bench;
#[cfg(feature = "cli")]
mod cli;
mod clock;
mod compaction;
mod compression;
mod concurrent;
mod consumers;
mod counters;
mod crash;
mod deletes;
#[cfg(feature = "zstd")]
mod format;
mod futures;
mod gaps;
mod host_table;
#[cfg(all(feature = "cli", unix))]
mod http;
mod journal;
mod manifest;
mod max_timestamp;
mod model;
mod read;
mod read_only;
#[cfg(target_os = "linux")]
mod real_full_disk;
mod real_kills;
#[cfg(unix)]
mod real_limits;
mod repair;
mod replication;
mod retention;
mod scenarios;
mod scheduler;
#[cfg(all(feature = "cli", unix))]
mod security;
#[cfg(feature = "cli")]
mod serve;
mod settings;
mod simulation;
mod space;
mod store;
mod support;
mod table;
mod topics;
mod transactions;
