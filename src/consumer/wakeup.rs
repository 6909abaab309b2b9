//! Waiting on the engine's clock for the first of many events.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use event_listener::{Event, EventListener};

use crate::fs::Env;

/// A latching waker: a wake-up is remembered until it is taken.
#[derive(Default)]
pub(super) struct Wakeup {
    woken: AtomicBool,
    pub event: Event,
}

impl Wakeup {
    /// Whether it was woken since the last call.
    pub(super) fn take(&self) -> bool {
        self.woken.swap(false, Ordering::SeqCst)
    }
}

impl Wake for Wakeup {
    fn wake(self: Arc<Self>) {
        self.woken.store(true, Ordering::SeqCst);
        self.event.notify(usize::MAX);
    }
}

/// Blocks until one of `listeners` has fired, or `deadline` comes.
pub(super) fn wait_for_any(env: &Env, mut listeners: Vec<EventListener>, deadline: Duration) {
    let wakeup = Arc::new(Wakeup::default());
    let waker = Waker::from(wakeup.clone());
    let context = &mut Context::from_waker(&waker);
    let mut fired = |listener: &mut EventListener| Pin::new(listener).poll(context).is_ready();
    if !listeners.iter_mut().any(&mut fired) {
        env.wait_for(|| wakeup.event.listen(), deadline, || wakeup.take().then_some(()));
        // Taking a notification keeps its event from passing it on to another listener.
        listeners.iter_mut().for_each(|listener| _ = fired(listener));
    }
}
