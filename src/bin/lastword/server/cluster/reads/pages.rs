//! A task that makes pages, one ahead of their reader.

use std::task::{Context, Poll};

use lastword::{ErrorKind, Message};
use tokio::sync::mpsc;

use super::super::{Error, Host, JobLength, Result};

/// A page ends once it has about this much.
pub(super) const PAGE_BYTES: usize = 64 << 10;

/// About what a message takes in a page.
pub(super) fn size_of_row(message: &Message) -> usize {
    let length = |bytes: Option<&[u8]>| bytes.map_or(0, <[u8]>::len);
    let headers = message.headers().map(|it| it.name.len() + length(it.value)).sum::<usize>();
    size_of::<Message>() + length(message.key()) + length(message.value()) + headers
}

/// Dropping it ends the task.
pub struct Pages<T>(mpsc::Receiver<Result<Option<T>>>);

pub(super) struct PageSender<T>(mpsc::Sender<Result<Option<T>>>);

impl<T: Send + 'static> Pages<T> {
    pub(super) fn make<F>(host: &Host, make: impl FnOnce(PageSender<T>) -> F) -> Self
    where
        F: Future<Output = Result> + Send + 'static,
    {
        let (sender, receiver) = mpsc::channel(1);
        let making = make(PageSender(sender.clone()));
        host.spawn(async move {
            let ended = tokio::select! {
                biased;
                () = sender.closed() => return,
                ended = making => ended,
            };
            _ = sender.send(ended.map(|()| None)).await;
        });
        Self(receiver)
    }

    /// `None` at the end. No call may follow that, or an error. It loses nothing if it is dropped.
    pub async fn next(&mut self) -> Result<Option<T>> {
        std::future::poll_fn(|context| self.poll_next(context)).await
    }

    pub(super) fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<Result<Option<T>>> {
        let cut = || Err(Error::refused(ErrorKind::Closed, "the read was cut short"));
        self.0.poll_recv(context).map(|page| page.unwrap_or_else(cut))
    }
}

impl<T> PageSender<T> {
    /// Returns once the reader has taken the page.
    pub(super) async fn send(&self, page: T) {
        _ = self.0.send(Ok(Some(page))).await;
        _ = self.0.reserve().await;
    }
}

/// One of the library's readers, whose calls may block, and so may its drop.
pub(super) struct Blocking<T: Send + 'static> {
    value: Option<T>,
    host: Host,
}

impl<T: Send + 'static> Blocking<T> {
    pub(super) async fn open(
        host: &Host,
        open: impl FnOnce() -> lastword::Result<T> + Send + 'static,
    ) -> lastword::Result<Self> {
        let own = host.clone();
        let open = || open().map(|value| Self { value: Some(value), host: own });
        host.blocking(JobLength::ForClient, open).await
    }

    /// For calls that do not block.
    pub(super) fn get(&mut self) -> &mut T {
        self.value.as_mut().expect("a call that is cancelled takes its caller with it")
    }

    pub(super) async fn with<R: Send + 'static>(
        &mut self,
        call: impl FnOnce(&mut T) -> R + Send + 'static,
    ) -> R {
        let mut lent = Self { value: self.value.take(), host: self.host.clone() };
        let call = move || (call(lent.get()), lent);
        let (result, mut lent) = self.host.blocking(JobLength::ForClient, call).await;
        self.value = lent.value.take();
        result
    }
}

impl<T: Send + 'static> Drop for Blocking<T> {
    fn drop(&mut self) {
        if let Some(value) = self.value.take() {
            let host = self.host.clone();
            self.host
                .spawn(async move { host.blocking(JobLength::ForClient, || drop(value)).await });
        }
    }
}
