//! What the engine logs through `tracing`.

use std::sync::{Arc, Mutex};

use tracing::{Event, Metadata, span};

/// Keeps each event as its level and fields.
#[derive(Clone, Default)]
struct Events(Arc<Mutex<Vec<String>>>);

impl tracing::Subscriber for Events {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn event(&self, event: &Event<'_>) {
        let mut line = event.metadata().level().to_string();
        event.record(&mut |field: &tracing::field::Field, value: &dyn std::fmt::Debug| {
            line += &format!(" {field}={value:?}");
        });
        self.0.lock().unwrap().push(line);
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

/// What `work` logs on this thread, an event to a line.
pub fn logged(work: impl FnOnce()) -> String {
    let events = Events::default();
    // With only one subscriber, `tracing` lets whichever thread comes first decide for all
    // whether an event is wanted, and the other tests' threads want none.
    let _second = tracing::Dispatch::new(Events::default());
    tracing::subscriber::with_default(events.clone(), work);
    events.0.lock().unwrap().join("\n")
}
