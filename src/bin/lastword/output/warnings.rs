//! Prints the engine's warnings and errors during a command, such as why a compaction failed.

use std::fmt::{Debug, Write};

use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

pub fn show_engine_warnings() {
    let subscriber = tracing_subscriber::registry().with(LevelFilter::WARN).with(StderrLayer);
    // This fails only if the subscriber is installed already.
    let _ = tracing::subscriber::set_global_default(subscriber);
}

struct StderrLayer;

impl<S: Subscriber> Layer<S> for StderrLayer {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut line = String::from("warning");
        event.record(&mut |field: &Field, value: &dyn Debug| {
            let _ = match field.name() {
                "message" | "error" => write!(line, ": {value:?}"),
                name => write!(line, ", {name} {value:?}"),
            };
        });
        super::eprint(line);
    }
}
