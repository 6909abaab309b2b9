//! Consumers and watches that are either blocking or async, behind one interface.

use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use lastword::{
    Appended, AsyncConsumer, AsyncWatch, Checkpoint, Consumer, Polled, QueueStatus, Result, Store,
    TableEvent, Transaction, Watch,
};

fn poll_once<T>(future: Pin<&mut impl Future<Output = T>>) -> Option<T> {
    match future.poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(output) => Some(output),
        Poll::Pending => None,
    }
}

/// Does a future's work on this thread. `None` if it then still waits for an event.
pub fn drive<T>(store: &Store, mut future: Pin<&mut impl Future<Output = T>>) -> Option<T> {
    loop {
        let output = poll_once(future.as_mut());
        if output.is_some() || !store.run_futures() {
            return output;
        }
    }
}

fn finish<T>(store: &Store, future: impl Future<Output = T>) -> T {
    drive(store, pin!(future)).expect("the future waits for nothing")
}

#[derive(Debug)]
pub enum AnyConsumer {
    Blocking(Box<Consumer>),
    Async(AsyncConsumer),
}

impl AnyConsumer {
    pub fn new(consumer: Consumer, is_async: bool) -> Self {
        if is_async { Self::Async(consumer.into_async()) } else { Self::Blocking(consumer.into()) }
    }

    /// `None` if an async one would wait.
    pub fn poll(&mut self, store: &Store, max: usize) -> Result<Option<Polled>> {
        match self {
            Self::Blocking(consumer) => consumer.poll(max, Duration::ZERO).map(Some),
            Self::Async(consumer) => drive(store, pin!(consumer.poll(max))).transpose(),
        }
    }

    /// Has an async one read, and drops the poll before it can return that.
    pub fn abandon_poll(&mut self, store: &Store, max: usize) {
        if let Self::Async(consumer) = self {
            // Any call makes the next poll read before it waits.
            finish(store, consumer.with(|_| Ok(()))).unwrap();
            assert!(poll_once(pin!(consumer.poll(max))).is_none());
            assert!(store.run_futures());
        }
    }

    /// Also gives the status as of the commit, since an async one may read on behind each call.
    pub fn commit(&mut self, store: &Store) -> Result<Vec<QueueStatus>> {
        let commit = |consumer: &mut Consumer| consumer.commit().map(|()| consumer.status());
        match self {
            Self::Blocking(consumer) => commit(consumer),
            Self::Async(consumer) => finish(store, consumer.with(commit)),
        }
    }

    /// Also gives the status just before the commit.
    pub fn commit_transaction(
        &mut self,
        store: &Store,
        transaction: Transaction,
    ) -> (Vec<QueueStatus>, Result<Vec<Appended>>) {
        let commit = |it: &mut Consumer| (it.status(), it.commit_transaction(transaction));
        match self {
            Self::Blocking(consumer) => commit(consumer),
            Self::Async(consumer) => finish(store, consumer.with(|it| Ok(commit(it)))).unwrap(),
        }
    }

    pub fn checkpoint(&mut self, store: &Store) -> Checkpoint {
        match self {
            Self::Blocking(consumer) => consumer.checkpoint(),
            Self::Async(consumer) => finish(store, consumer.checkpoint()).unwrap(),
        }
    }

    pub fn close(self, store: &Store) -> Result<()> {
        match self {
            Self::Blocking(consumer) => consumer.close(),
            Self::Async(consumer) => finish(store, consumer.close()),
        }
    }
}

pub enum AnyWatch {
    Blocking(Box<Watch>),
    Async(AsyncWatch),
}

impl AnyWatch {
    pub fn new(watch: Watch, is_async: bool) -> Self {
        if is_async { Self::Async(watch.into_async()) } else { Self::Blocking(watch.into()) }
    }

    /// `None` if it would wait. An async one's future is then dropped.
    pub fn next(&mut self, store: &Store) -> Result<Option<TableEvent>> {
        match self {
            Self::Blocking(watch) => watch.poll(Duration::ZERO),
            Self::Async(watch) => drive(store, pin!(watch.next())).transpose(),
        }
    }
}
