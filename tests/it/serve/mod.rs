//! `lastword serve`, through the real binary on a free loopback port.
//!
//! The client here uses the server's own protocol module. Third-party clients check that module, in
//! `tests/clients`.

mod admin;
mod beside;
pub mod client;
mod cluster;
mod consumer_groups;
mod fetch_sessions;
mod group_permissions;
mod groups;
mod isolation;
mod limits;
#[cfg(unix)]
mod log;
mod memory;
mod messages;
mod metrics;
mod producers;
#[allow(dead_code, unused_imports, reason = "the server uses the rest")]
#[path = "../../../src/bin/lastword/server/kafka/protocol/mod.rs"]
pub mod protocol;
mod settings;
#[cfg(unix)]
mod socket;
mod transactional;
mod transactional_offsets;
mod transactions;

use std::io::{BufRead, BufReader, Lines, Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStderr, Command, Stdio};

use lastword::{CompactionStart, Routing, Store, TopicConfig};
use tempfile::TempDir;

use crate::cli::harness::{Ended, Running, Shell};
use client::Client;

/// The topic that most tests use.
const TOPIC: &str = "t";

fn manual() -> TopicConfig {
    TopicConfig::default().routing(Routing::Manual)
}

/// A store's directory, filled through the library. A group's first member there waits for no other.
fn prepared(fill: impl FnOnce(&Store)) -> TempDir {
    let dir = TempDir::new().unwrap();
    let store = Store::options().compaction(CompactionStart::Paused).open(dir.path()).unwrap();
    store.alter(|config| config.set("group.initial.rebalance.delay.ms", "0")).unwrap();
    fill(&store);
    store.close().unwrap();
    dir
}

/// A store with [`TOPIC`], empty.
fn with_topic(config: TopicConfig) -> TempDir {
    prepared(|store| drop(store.create_topic(TOPIC, config).unwrap()))
}

#[cfg(unix)]
fn terminate(process: &Child) {
    let signal = format!("kill -TERM {}", process.id());
    assert!(Command::new("sh").args(["-c", &signal]).status().unwrap().success());
}

/// Runs the binary after `script`, which may set its limits or its umask.
#[cfg(unix)]
fn after_script(script: &str) -> Command {
    let mut shell = Command::new("sh");
    let script = format!("{script} && exec \"$0\" \"$@\"");
    shell.args(["-c", &script, env!("CARGO_BIN_EXE_lastword")]);
    shell
}

/// A running server. Dropping it kills it.
struct Server {
    process: Child,
    log: Lines<BufReader<ChildStderr>>,
    /// The lines that have been read from it.
    seen: Vec<String>,
    dir: PathBuf,
    address: String,
    metrics: String,
}

impl Server {
    fn start(dir: impl AsRef<Path>, options: &[&str]) -> Self {
        Self::start_as(Command::new(env!("CARGO_BIN_EXE_lastword")), dir, options)
    }

    /// `program` runs the binary with the arguments that are added to it.
    fn start_as(mut program: Command, dir: impl AsRef<Path>, options: &[&str]) -> Self {
        let dir = dir.as_ref().to_owned();
        let mut process = program
            .arg("--dir")
            .arg(&dir)
            .args(["--no-compactor", "serve", "--listen=127.0.0.1:0", "--metrics=127.0.0.1:0"])
            .args(options)
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let log = BufReader::new(process.stderr.take().unwrap()).lines();
        let (seen, address, metrics) = Default::default();
        let mut server = Self { process, log, seen, dir, address, metrics };
        server.metrics = server.logged("metrics at http://").replace("/metrics", "");
        server.address = server.logged("listening on ");
        server
    }

    /// Waits for a line of the log with `text`, and returns the rest of that line.
    fn logged(&mut self, text: &str) -> String {
        for line in self.log.by_ref().map(Result::unwrap) {
            self.seen.push(line.clone());
            if let Some((_, rest)) = line.split_once(text) {
                return rest.into();
            }
        }
        panic!("the server ended without saying {text:?}: {:?}", self.seen);
    }

    /// Starts another command on its store.
    fn spawn(&self, line: &str) -> Running {
        let mut command = Shell::new().command(line);
        command.current_dir(&self.dir).env("LASTWORD_DIR", &self.dir);
        command.into()
    }

    fn run(&self, line: &str) -> Ended {
        self.spawn(line).wait()
    }

    /// Stops it cleanly, and returns its whole log.
    #[cfg(unix)]
    fn stop(mut self) -> Vec<String> {
        terminate(&self.process);
        self.seen.extend(self.log.by_ref().map(Result::unwrap));
        assert!(self.process.wait().unwrap().success(), "{:?}", self.seen);
        std::mem::take(&mut self.seen)
    }

    fn connect(&self) -> Client {
        Client::connect(&self.address)
    }

    fn scrape(&self, path: &str) -> String {
        let (mut stream, mut page) = (Client::connect(&self.metrics).stream, String::new());
        write!(stream, "GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n").unwrap();
        stream.read_to_string(&mut page).unwrap();
        page
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}
