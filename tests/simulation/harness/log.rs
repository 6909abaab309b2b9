//! What the nodes log, stamped with the simulation's time.

use std::fmt::{self, Write};

use parking_lot::Mutex;
use tracing::field::Field;
use tracing::{Event, Level, Metadata, Subscriber, span};

static WARNINGS: Mutex<Vec<(String, String)>> = Mutex::new(Vec::new());

struct Log {
    /// The least that is printed.
    shown: Option<Level>,
}

pub fn install() {
    let shown = std::env::var("LASTWORD_SIM_LOG").ok().map(|it| it.parse().unwrap_or(Level::INFO));
    _ = tracing::subscriber::set_global_default(Log { shown: shown.map(|it| it.max(Level::INFO)) });
}

/// Whether a node has logged a warning with this text.
pub fn has_warned(node: u32, text: &str) -> bool {
    WARNINGS
        .lock()
        .iter()
        .any(|(host, line)| *host == super::host_name(node) && line.contains(text))
}

thread_local! {
    /// The host whose turn it is.
    static HOST: std::cell::RefCell<String> = const { std::cell::RefCell::new(String::new()) };
}

impl Subscriber for Log {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        let most = match metadata.target().split("::").next() {
            Some("turmoil") => return metadata.is_span() && metadata.name() == "node",
            Some("simulation") => self.shown.or(Some(Level::WARN)),
            Some("lastword") if self.shown > Some(Level::INFO) => Some(Level::INFO),
            Some("lastword") => Some(Level::WARN),
            _ => (self.shown > Some(Level::DEBUG)).then_some(Level::WARN),
        };
        metadata.is_event() && Some(*metadata.level()) <= most
    }

    fn new_span(&self, span: &span::Attributes<'_>) -> span::Id {
        span.record(&mut |_: &Field, name: &dyn fmt::Debug| {
            HOST.with_borrow_mut(|host| *host = format!("{name:?}").replace('"', ""));
        });
        span::Id::from_u64(1)
    }

    fn event(&self, event: &Event<'_>) {
        let (host, mut line) = (HOST.with_borrow(String::clone), String::new());
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| match field.name() {
            "message" => _ = write!(line, " {value:?}"),
            name => _ = write!(line, " {name}={value:?}"),
        });
        // A store whose process has ended complains as it is dropped.
        if self.shown.is_some() && !line.contains("the simulated process has ended") {
            println!("{:8.3} {host:6}{line}", super::now().as_secs_f64());
        }
        if *event.metadata().level() <= Level::WARN {
            WARNINGS.lock().push((host, line));
        }
    }

    fn exit(&self, _: &span::Id) {
        HOST.with_borrow_mut(String::clear);
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}

    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}

    fn enter(&self, _: &span::Id) {}
}
