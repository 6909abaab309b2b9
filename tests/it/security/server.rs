//! A server whose store has users, and clients that log in to it.

use std::io::{BufRead, BufReader};
use std::sync::{Arc, Mutex};

use base64::prelude::{BASE64_STANDARD, Engine};

use super::*;
use crate::cli::harness::Running;
use crate::http::client::{Client, Stream};

pub fn password(user: &str) -> String {
    format!("{user}-s3cret")
}

pub fn basic(user: &str, password: &str) -> String {
    format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}")))
}

/// `line` is a name, and any flags.
#[track_caller]
pub fn add_user(shell: &Shell, line: &str) {
    shell.pipe(password(line.split(' ').next().unwrap()), &format!("user add {line}")).ok();
}

/// Dropping it kills it.
pub struct Server {
    pub process: Running,
    pub shell: Shell,
    pub http: Client,
    pub metrics: Client,
    pub kafka: String,
    log: Arc<Mutex<String>>,
}

impl Server {
    /// With the admin `root`, the user `ann`, who may do nothing, and the topic `t`.
    pub fn start(options: &str) -> Self {
        let server = Self::start_in(Shell::new(), options);
        server.run("topic create t");
        add_user(&server.shell, "root --admin");
        add_user(&server.shell, "ann");
        server
    }

    pub fn start_in(shell: Shell, options: &str) -> Self {
        let listeners = "--listen=127.0.0.1:0 --http=127.0.0.1:0 --metrics=127.0.0.1:0";
        let mut process = shell.start(&format!("--no-compactor serve {listeners} {options}"));
        let (mut output, mut text) =
            (BufReader::new(process.child.stderr.take().unwrap()), String::new());
        while !text.contains("listening on ") {
            assert!(output.read_line(&mut text).unwrap() > 0, "the server has ended: {text}");
        }
        let [http, metrics, kafka] =
            ["console at ", "metrics at ", "listening on "].map(|notice| {
                let url = text.split_once(notice).unwrap().1.lines().next().unwrap();
                url.split('/').find(|part| part.starts_with("127.")).unwrap().to_owned()
            });
        let log = Arc::new(Mutex::new(text));
        let shared = Arc::clone(&log);
        std::thread::spawn(move || {
            output
                .lines()
                .map_while(Result::ok)
                .for_each(|it| *shared.lock().unwrap() += &(it + "\n"))
        });
        Self { process, shell, http: Client::new(http), metrics: Client::new(metrics), kafka, log }
    }

    /// Kills it, and starts it again.
    pub fn restart(self) -> Self {
        drop(self.process);
        Self::start_in(self.shell, "")
    }

    /// Runs a command as the operator.
    #[track_caller]
    pub fn run(&self, line: &str) -> String {
        self.shell.run(line).ok()
    }

    /// Waits until the log has `text`, and returns all of it.
    #[track_caller]
    pub fn logged(&self, text: &str) -> String {
        wait_until(|| self.log.lock().unwrap().contains(text));
        self.log.lock().unwrap().clone()
    }

    /// `line` is a method and a target.
    pub fn send(&self, user: &str, line: &str, body: impl ToString) -> Reply {
        let ((method, target), login) =
            (line.split_once(' ').unwrap(), basic(user, &password(user)));
        self.http.send(method, target, &[("Authorization", &login)], body.to_string())
    }

    #[track_caller]
    pub fn stream(&self, user: &str, line: &str) -> Stream {
        let ((method, target), login) =
            (line.split_once(' ').unwrap(), basic(user, &password(user)));
        self.http.stream(method, target, &[("Authorization", &login)], "")
    }

    /// The status of a request that any user may make.
    pub fn http_login(&self, user: &str, password: &str) -> u16 {
        self.http.send("GET", "/v1/topics", &[("Authorization", &basic(user, password))], "").status
    }

    pub fn connect(&self) -> Kafka {
        Kafka::connect(&self.kafka)
    }

    #[track_caller]
    pub fn connect_as(&self, user: &str) -> Kafka {
        let mut client = self.connect();
        sasl::log_in(&mut client, "PLAIN", user, &password(user)).unwrap();
        client
    }

    pub fn kafka_login(&self, mechanism: &str, user: &str, password: &str) -> Result<(), Code> {
        sasl::log_in(&mut self.connect(), mechanism, user, password)
    }
}
