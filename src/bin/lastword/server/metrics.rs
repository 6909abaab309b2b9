//! Counters, and the HTTP endpoint that gives them to Prometheus.

use std::fmt::{Display, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use lastword::{QueueCounters, Store};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::broker::Broker;
use super::wire::Api;

const MAX_HTTP_HEAD: u64 = 16 << 10;
const SCRAPE_TIME: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Counter(AtomicU64);

impl Counter {
    pub fn add(&self, amount: usize) {
        self.0.fetch_add(amount as u64, Relaxed);
    }

    /// Counts one for as long as the guard lives.
    pub fn hold(&self) -> Held<'_> {
        self.add(1);
        Held(self)
    }

    fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

pub struct Held<'a>(&'a Counter);

impl Drop for Held<'_> {
    fn drop(&mut self) {
        self.0.0.fetch_sub(1, Relaxed);
    }
}

#[derive(Default)]
pub struct Metrics {
    pub connections: Counter,
    pub connections_refused: Counter,
    pub connections_dropped: Counter,
    pub bytes_received: Counter,
    pub bytes_sent: Counter,
    pub messages_produced: Counter,
    pub messages_fetched: Counter,
    pub batches_refused: Counter,
    requests: [Counter; Api::ALL.len()],
    request_micros: [Counter; Api::ALL.len()],
}

impl Metrics {
    pub fn answered(&self, api: Api, after: Duration) {
        self.requests[api as usize].add(1);
        self.request_micros[api as usize].add(after.as_micros() as usize);
    }

    fn write(&self, page: &mut Page) {
        let plain = [
            ("connections", "Open connections.", &self.connections),
            ("connections_refused_total", "Connections over the limit.", &self.connections_refused),
            ("connections_dropped_total", "Closed for a fault.", &self.connections_dropped),
            ("received_bytes_total", "Bytes of requests.", &self.bytes_received),
            ("sent_bytes_total", "Bytes of responses.", &self.bytes_sent),
            ("produced_messages_total", "Messages acknowledged.", &self.messages_produced),
            ("fetched_messages_total", "Messages put in responses.", &self.messages_fetched),
            ("refused_batches_total", "Batches answered with an error.", &self.batches_refused),
        ];
        for (name, help, counter) in plain {
            page.family(name, help, [("", counter.get())]);
        }
        let labels = || Api::ALL.iter().map(|api| format!("{{api=\"{api:?}\"}}"));
        let counts = self.requests.iter().map(Counter::get);
        page.family("requests_total", "Requests answered.", labels().zip(counts));
        let seconds = self.request_micros.iter().map(|micros| micros.get() as f64 / 1e6);
        page.family("request_seconds_total", "Time to answer, with waits.", labels().zip(seconds));
    }
}

/// Text in Prometheus's exposition format.
#[derive(Default)]
struct Page(String);

impl Page {
    fn family(
        &mut self,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = (impl Display, impl Display)>,
    ) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        _ = writeln!(self.0, "# HELP lastword_{name} {help}\n# TYPE lastword_{name} {kind}");
        for (labels, value) in samples {
            _ = writeln!(self.0, "lastword_{name}{labels} {value}");
        }
    }
}

fn render(broker: &Broker) -> String {
    let mut page = Page::default();
    broker.metrics.write(&mut page);
    page.family("memory_bytes", "In use of --max-memory-bytes.", [("", broker.memory.used())]);
    page.family("memory_waiters", "Requests that wait for it.", [("", broker.memory.waiting())]);
    write_queues(&broker.store, &mut page);
    write_groups(&broker.store, &mut page);
    page.0
}

fn write_groups(store: &Store, page: &mut Page) {
    let groups = store.groups();
    page.family("groups_failing", "1 if they cannot be read.", [("", u8::from(groups.is_err()))]);
    let samples = groups.unwrap_or_default().into_iter().map(|group| {
        let name = group.name.replace('\\', r"\\").replace('"', r#"\""#).replace('\n', r"\n");
        (format!("{{group=\"{name}\"}}"), u8::from(group.lost))
    });
    page.family("group_lost", "1 if it may have missed a delete, until it is reset.", samples);
}

fn write_queues(store: &Store, page: &mut Page) {
    let (mut queues, mut topics) = (Vec::new(), Vec::new());
    // A topic's name has no character that a label would need escaped.
    for name in store.topic_names().unwrap_or_default() {
        let counters = store.topic(&name).and_then(|topic| topic.counters());
        topics.push((format!("{{topic=\"{name}\"}}"), u8::from(counters.is_err())));
        for queue in counters.unwrap_or_default() {
            queues.push((format!("{{topic=\"{name}\",queue=\"{}\"}}", queue.queue), queue));
        }
    }
    page.family("topic_failing", "1 if the topic will not open.", topics);

    let mut gauge = |name, help, value: fn(&QueueCounters) -> u64| {
        page.family(name, help, queues.iter().map(|(labels, queue)| (labels, value(queue))));
    };
    gauge("queue_start_offset", "All below it was trimmed.", |queue| queue.start);
    gauge("queue_end_offset", "The committed end.", |queue| queue.end);
    gauge("queue_messages", "Messages stored.", |queue| queue.messages);
    gauge("queue_bytes", "Bytes of segments.", |queue| queue.bytes);
    gauge("queue_garbage_bytes", "As the compactor last found it.", |queue| queue.garbage_bytes);
    gauge("queue_failing", "1 if it is damaged or failing.", |queue| queue.failing.into());
    gauge("queue_erasure_overdue_seconds", "Time past max.compaction.lag.ms.", |queue| {
        queue.overdue.unwrap_or_default().as_secs()
    });
}

/// Answers one HTTP request, then closes the connection. It blocks its thread to read the store.
pub async fn answer(broker: Arc<Broker>, mut stream: TcpStream) {
    let exchange = async {
        let mut head = BufReader::new(&mut stream).take(MAX_HTTP_HEAD).lines();
        let request = head.next_line().await?.unwrap_or_default();
        while head.next_line().await?.is_some_and(|line| !line.is_empty()) {}

        let (status, body) = match request.split([' ', '?']).take(2).collect::<Vec<_>>()[..] {
            ["GET", "/metrics"] => ("200 OK", render(&broker)),
            _ => ("404 Not Found", "Only GET /metrics is served.\n".into()),
        };
        let response = format!(
            "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n\
             Content-Length: {}\r\nConnection: close\r\n\r\n{body}",
            body.len()
        );
        stream.write_all(response.as_bytes()).await
    };
    _ = timeout(SCRAPE_TIME, exchange).await;
}
