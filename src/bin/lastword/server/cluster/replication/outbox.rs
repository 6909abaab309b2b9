//! The queues that have news for one destination.

use std::collections::BTreeSet;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::timeout;

use super::super::QueueId;

/// How long a new high watermark waits for an append to travel with. Under load a request of its own
/// would double their number, and hold up the next appends.
const COMMIT_DELAY: Duration = Duration::from_millis(1);

#[derive(Default)]
pub(super) struct Outbox {
    news: Mutex<News>,
    wake: Notify,
}

#[derive(Default)]
struct News {
    queues: BTreeSet<QueueId>,
    is_due: bool,
}

impl Outbox {
    pub(super) fn add(&self, queue: QueueId) {
        let mut news = self.news.lock();
        news.queues.insert(queue);
        if !std::mem::replace(&mut news.is_due, true) {
            self.wake.notify_one();
        }
    }

    /// For a queue whose only news is its high watermark.
    pub(super) fn add_commit(&self, queue: QueueId) {
        let mut news = self.news.lock();
        if news.queues.insert(queue) && news.queues.len() == 1 {
            self.wake.notify_one();
        }
    }

    /// Returns once there is something to take.
    pub(super) async fn filled(&self) {
        self.wait_for(|news| !news.queues.is_empty()).await;
        _ = timeout(COMMIT_DELAY, self.wait_for(|news| news.is_due)).await;
        self.news.lock().is_due = true;
    }

    async fn wait_for(&self, is_met: fn(&News) -> bool) {
        while !is_met(&self.news.lock()) {
            self.wake.notified().await;
        }
    }

    /// All of the queues, if any is due.
    pub(super) fn take(&self) -> BTreeSet<QueueId> {
        let mut news = self.news.lock();
        if news.is_due { std::mem::take(&mut *news).queues } else { BTreeSet::new() }
    }
}
