//! `lastword serve`, through the real binary on a free loopback port.
//!
//! The client here uses the server's own protocol module. Third-party clients check that module, in
//! `tests/clients`.

mod admin;
mod beside;
mod client;
mod groups;
mod isolation;
mod limits;
mod memory;
mod messages;
mod metrics;
mod producers;
#[allow(dead_code, unused_imports, reason = "the server uses the rest")]
#[path = "../../../src/bin/lastword/server/kafka/protocol/mod.rs"]
mod protocol;
mod settings;
mod transactional;
mod transactional_offsets;
mod transactions;

use std::io::{BufRead, BufReader, Lines, Read, Write};
use std::process::{Child, ChildStderr, Command, Stdio};

use lastword::{CompactionStart, Routing, Store, TopicConfig};
use tempfile::TempDir;

use client::Client;

/// The topic that most tests use.
const TOPIC: &str = "t";

fn manual() -> TopicConfig {
    TopicConfig::default().routing(Routing::Manual)
}

/// A store's directory, filled through the library.
fn prepared(fill: impl FnOnce(&Store)) -> TempDir {
    let dir = TempDir::new().unwrap();
    let store = Store::options().compaction(CompactionStart::Paused).open(dir.path()).unwrap();
    fill(&store);
    store.close().unwrap();
    dir
}

/// A store with [`TOPIC`], empty.
fn with_topic(config: TopicConfig) -> TempDir {
    prepared(|store| drop(store.create_topic(TOPIC, config).unwrap()))
}

/// A running server. Dropping it kills it.
struct Server {
    process: Child,
    log: Lines<BufReader<ChildStderr>>,
    address: String,
    metrics: String,
}

impl Server {
    fn start(dir: &TempDir, options: &[&str]) -> Self {
        Self::start_as(Command::new(env!("CARGO_BIN_EXE_lastword")), dir, options)
    }

    /// `program` runs the binary with the arguments that are added to it.
    fn start_as(mut program: Command, dir: &TempDir, options: &[&str]) -> Self {
        let mut process = program
            .arg("--dir")
            .arg(dir.path())
            .args(["--no-compactor", "serve", "--listen=127.0.0.1:0", "--metrics=127.0.0.1:0"])
            .args(options)
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let log = BufReader::new(process.stderr.take().unwrap()).lines();
        let mut server = Self { process, log, address: String::new(), metrics: String::new() };
        server.metrics = server.logged("metrics at http://").replace("/metrics", "");
        server.address = server.logged("listening on ");
        server
    }

    /// Waits for a line of the log with `text`, and returns the rest of that line.
    fn logged(&mut self, text: &str) -> String {
        let mut others = Vec::new();
        for line in self.log.by_ref().map(Result::unwrap) {
            match line.split_once(text) {
                Some((_, rest)) => return rest.into(),
                None => others.push(line),
            }
        }
        panic!("the server ended without saying {text:?}: {others:?}");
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
