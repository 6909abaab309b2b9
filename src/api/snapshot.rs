//! The handles on a snapshot and on a scan of it.

use std::sync::Arc;

use super::{History, SortedScan, Topic};
use crate::debug::impl_debug;
use crate::error::Result;
use crate::log::Checkpoint;
use crate::message::Message;
use crate::topic::{self, AsOf, KeyLog, Page, SnapshotInner, TableScanner};

/// A topic's table as it stood at one moment, unchanged by later writes, expiry and compaction.
///
/// It holds every write that was committed before it was taken, and never part of
/// a batch or of a transaction. Across queues it is not one instant: of two writes to different queues that
/// overlap the call, it may hold the later and not the earlier.
///
/// It copies nothing, but while it is open the files that it needs stay on disk and newer
/// tombstones are not dropped, so do not keep one for long. Clones share it.
///
/// ```
#[doc = example_setup!(store)]
/// let topic = store.create_topic("config", TopicConfig::default())?;
/// topic.put("db/host", "alpha")?;
/// let snapshot = topic.snapshot()?;
/// topic.put("db/host", "beta")?;
///
/// for message in snapshot.scan().prefix("db/") {
///     assert_eq!(message?.value(), Some(&b"alpha"[..]));
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Snapshot {
    pub(crate) inner: Arc<SnapshotInner>,
    /// Dropped after `inner`, so that the pins are released before the store closes.
    pub(super) topic: Topic,
}

impl Snapshot {
    /// The message that held the key's value, as [`Topic::get`] would have given it.
    pub fn get(&self, key: impl AsRef<[u8]>) -> Result<Option<Message>> {
        self.inner.get(key.as_ref())
    }

    /// [`get`](Self::get) for each key, in their order. It is faster, since their reads of memory
    /// overlap.
    pub fn get_many(&self, keys: &[impl AsRef<[u8]>]) -> Result<Vec<Option<Message>>> {
        topic::get_many_in(&self.inner, &keys.iter().map(AsRef::as_ref).collect::<Vec<_>>())
    }

    /// The key's latest message, as [`Topic::latest`] would have given it.
    pub fn latest(&self, key: impl AsRef<[u8]>) -> Result<Option<Message>> {
        self.inner.latest(key.as_ref())
    }

    /// The key's stored messages, as [`Topic::history`] would have given them.
    pub fn history(&self, key: impl AsRef<[u8]>) -> Result<History> {
        History::new(&self.topic, KeyLog::of_snapshot(&self.inner, key.as_ref()))
    }

    /// The key's value at an earlier moment, as [`Topic::get_as_of`] would have given it.
    pub fn get_as_of(&self, key: impl AsRef<[u8]>, moment: AsOf<'_>) -> Result<Option<Message>> {
        topic::get_as_of(&KeyLog::of_snapshot(&self.inner, key.as_ref()), moment)
    }

    /// The latest message of every live key, in no particular order. It holds no keys in memory.
    pub fn scan(&self) -> Scan {
        Scan { inner: TableScanner::new(self.inner.clone()), topic: self.topic.clone() }
    }

    /// The latest message of every live key, in the order of the keys' bytes. It can be narrowed to
    /// a prefix or a range, reversed, and read in pages.
    pub fn sorted(&self) -> SortedScan {
        SortedScan::new(self.clone())
    }

    /// Its position in each queue. Reading on from there gives each later change once. Where a
    /// transaction was undecided it is that one's first offset, so the changes behind it come again.
    pub fn checkpoint(&self) -> Checkpoint {
        self.inner.checkpoint()
    }
}

impl_debug!(Snapshot, |it| { topic: it.topic.name() });

/// An iterator over a table's messages. After an error it yields nothing more.
#[must_use = "a scan does nothing until it is iterated"]
pub struct Scan {
    inner: TableScanner,
    topic: Topic,
}

impl Scan {
    /// Limits it to keys that start with `prefix`. With `index.ordered` it then costs about what it
    /// returns, and at most about as much as a whole scan, which it takes otherwise.
    pub fn prefix(mut self, prefix: impl AsRef<[u8]>) -> Self {
        self.inner.prefix = prefix.as_ref().to_vec();
        self
    }

    /// Yields the messages in pages, which lend them. That is faster than owning each.
    ///
    /// ```
    #[doc = example_setup!(topic)]
    /// topic.put("AAPL", "190.1")?;
    /// let mut bytes = 0;
    /// for page in topic.snapshot()?.scan().pages() {
    ///     for message in &page? {
    ///         bytes += message.value().map_or(0, <[u8]>::len);
    ///     }
    /// }
    /// assert_eq!(bytes, 5);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn pages(mut self) -> impl Iterator<Item = Result<Page>> + Send {
        std::iter::from_fn(move || {
            // The closure must own all of the scan, or the store could close under it.
            let scan = &mut self;
            scan.inner.next_page()
        })
    }
}

impl Iterator for Scan {
    type Item = Result<Message>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        self.inner.next()
    }
}

impl_debug!(Scan, |it| { topic: it.topic.name() });
