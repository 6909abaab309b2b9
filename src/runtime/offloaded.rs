//! A value whose methods block, lent to the [`BlockingPool`] for each of them.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::task::Poll;

use event_listener::EventListener;

use super::blocking_pool::{BlockingPool, Call, CallSequence};
use crate::error::{Error, Result};

/// A call goes on if its future is dropped, and the next use waits for it.
pub(crate) struct Offloaded<S> {
    pool: Arc<BlockingPool>,
    sequence: Arc<CallSequence>,
    state: State<S>,
}

enum State<S> {
    Here(Box<S>),
    Lent(Call<Box<S>>),
    /// A call has panicked, and taken the value along.
    Lost(Error),
}

impl<S: Send + 'static> Offloaded<S> {
    pub(crate) fn new(pool: Arc<BlockingPool>, value: S) -> Self {
        Self { pool, sequence: Arc::default(), state: State::Here(Box::new(value)) }
    }

    /// The value, once no call has it.
    pub(crate) async fn get(&mut self) -> Result<&mut S> {
        if let State::Lent(call) = &mut self.state {
            self.state = call.await.map_or_else(State::Lost, State::Here);
        }
        match &mut self.state {
            State::Here(value) => Ok(value),
            State::Lost(error) => Err(error.clone()),
            State::Lent(_) => unreachable!("the call has ended"),
        }
    }

    /// Starts `work` on the value, which [`Self::get`] must just have given.
    pub(crate) fn lend(&mut self, work: impl FnOnce(&mut S) + Send + 'static) {
        let placeholder = State::Lost(Error::invalid("it is in use"));
        self.state = match std::mem::replace(&mut self.state, placeholder) {
            State::Here(mut value) => State::Lent(self.pool.call(&self.sequence, move || {
                work(&mut value);
                Ok(value)
            })),
            other => other,
        };
    }

    /// [Lends](Self::lend) the value, and waits for the result. A panic leaves the value usable.
    pub(crate) async fn run<T: Send + 'static>(
        &mut self,
        work: impl FnOnce(&mut S) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (sender, result) = crossbeam_channel::bounded(1);
        self.lend(move |value| _ = sender.send(catch_unwind(AssertUnwindSafe(|| work(value)))));
        self.get().await?;
        let result = result.try_recv().map_err(|_| Error::invalid("the call did not run"))?;
        result.unwrap_or_else(|panic| Err(Error::panicked(&*panic)))
    }

    /// Gives the value to `work`, which also drops it off the polling thread.
    pub(crate) async fn finish(
        mut self,
        work: impl FnOnce(S) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        self.get().await?;
        let State::Here(value) = self.state else { return Ok(()) };
        self.pool.call(&self.sequence, move || work(*value)).await
    }
}

/// Resolves once one of `listeners` has fired, and then clears them.
pub(crate) async fn any_event(listeners: &mut Vec<EventListener>) {
    std::future::poll_fn(|context| {
        let mut fired = |listener: &mut EventListener| Pin::new(listener).poll(context).is_ready();
        if !listeners.is_empty() && !listeners.iter_mut().any(&mut fired) {
            return Poll::Pending;
        }
        listeners.clear();
        Poll::Ready(())
    })
    .await;
}
