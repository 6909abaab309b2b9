//! Starts, stops and observes the server.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::ops::Deref;
use std::thread;

use lastword::{CompactionStart, Store};

use super::client::PATIENCE;
use super::*;
use crate::cli::harness::{Running, wait_until};

/// A running server, and a client of it. Dropping it kills it.
pub struct Server {
    process: Running,
    pub shell: Shell,
    client: Client,
    monitor: Client,
    kafka: String,
}

impl Server {
    pub fn start(options: &str) -> Self {
        Self::start_in(Shell::new(), options)
    }

    /// With a topic `t`, created with this body.
    pub fn with_topic(topic: Value) -> Self {
        let server = Self::start("");
        server.create("t", topic);
        server
    }

    /// On a store that is filled through the library.
    pub fn prepared(options: &str, fill: impl FnOnce(&Store)) -> Self {
        let shell = Shell::new();
        let paused = Store::options().compaction(CompactionStart::Paused);
        let store = paused.open(shell.path("store")).unwrap();
        fill(&store);
        store.close().unwrap();
        Self::start_in(shell, options)
    }

    pub fn start_in(shell: Shell, options: &str) -> Self {
        let listeners = "--listen=127.0.0.1:0 --http=127.0.0.1:0 --metrics=127.0.0.1:0";
        let command = shell.command(&format!("--no-compactor serve {listeners} {options}"));
        let mut process = Running::from(command);
        let (mut log, mut text) =
            (BufReader::new(process.child.stderr.take().unwrap()), String::new());
        let notices = ["console at http://", "metrics at http://", "listening on "];
        while !notices.iter().all(|notice| text.contains(notice)) {
            assert!(log.read_line(&mut text).unwrap() > 0, "the server has ended: {text}");
        }
        thread::spawn(move || io::copy(&mut log, &mut io::sink()));
        let [http, metrics, kafka] = notices.map(|notice| {
            let rest = text.split_once(notice).unwrap().1;
            rest.split(['/', ' ', '\n']).next().unwrap().to_owned()
        });
        Self { process, shell, client: Client::new(http), monitor: Client::new(metrics), kafka }
    }

    /// With SIGKILL.
    pub fn kill(self) -> Shell {
        self.shell
    }

    /// With SIGTERM, after which it must end well.
    pub fn stop(mut self) -> Shell {
        self.process.send_signal("TERM");
        assert!(self.process.child.wait().unwrap().success());
        self.shell
    }

    pub fn metric(&self, name: &str) -> usize {
        let (page, name) = (self.monitor.get("/metrics").ok().text(), format!("lastword_{name} "));
        page.lines().find_map(|line| line.strip_prefix(&name)).expect(&name).parse().unwrap()
    }

    /// Waits for what the server does after it has answered, or for a client that it does not answer.
    #[track_caller]
    pub fn await_metric(&self, name: &str, is_reached: impl Fn(usize) -> bool) {
        wait_until(|| is_reached(self.metric(name)));
    }

    /// A field of `/proc/PID/status`, in bytes.
    #[cfg(target_os = "linux")]
    pub fn process_bytes(&self, field: &str) -> usize {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.process.child.id()));
        let value =
            status.unwrap().lines().find_map(|it| it.strip_prefix(field).map(str::to_owned));
        value.unwrap().trim_matches([':', ' ', '\t', 'k', 'B']).parse::<usize>().unwrap() << 10
    }

    /// Sends one request of the Kafka protocol, and returns its response.
    fn call_kafka(&self, api: i16, version: i16, body: &[&[u8]]) -> Vec<u8> {
        let head = [api.to_be_bytes(), version.to_be_bytes(), [0; 2], [0; 2], [0; 2]].concat();
        let frame = [head, body.concat()].concat();
        let mut stream = TcpStream::connect(&self.kafka).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.write_all(&[&(frame.len() as u32).to_be_bytes()[..], &frame].concat()).unwrap();
        let mut size = [0; 4];
        stream.read_exact(&mut size).unwrap();
        let mut response = vec![0; u32::from_be_bytes(size) as usize];
        stream.read_exact(&mut response).unwrap();
        response
    }

    /// Kafka's Metadata for `t`, which creates it with the server's defaults.
    pub fn create_by_kafka(&self) {
        self.call_kafka(3, 1, &[ONE, TOPIC]);
    }

    /// Kafka's Fetch from the start of queue 0 of `t`.
    pub fn fetch_by_kafka(&self) -> Vec<u8> {
        let (no_replica, zero, max_bytes) = (&[0xff; 4], &[0; 4], &(MIB as u32).to_be_bytes());
        let limits = [&no_replica[..], zero, zero, max_bytes, &[0]].concat();
        self.call_kafka(1, 4, &[&limits, ONE, TOPIC, ONE, zero, &[0; 8], max_bytes])
    }
}

const ONE: &[u8] = &[0, 0, 0, 1];
const TOPIC: &[u8] = b"\0\x01t";

impl Deref for Server {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}
