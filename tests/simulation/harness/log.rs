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
        let is_ours = ["lastword", "simulation"].iter().any(|it| metadata.target().starts_with(it));
        match metadata.is_span() {
            true => metadata.target().starts_with("turmoil") && metadata.name() == "node",
            false if is_ours => *metadata.level() <= self.shown.unwrap_or(Level::WARN),
            false => self.shown > Some(Level::INFO) && *metadata.level() <= Level::WARN,
        }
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
        if self.shown.is_some() {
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
