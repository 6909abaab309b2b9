//! The handle on a range of a snapshot's keys.

use super::Snapshot;
use crate::debug::impl_debug;
use crate::error::Result;
use crate::index::Direction;
use crate::message::Message;
use crate::topic::{RangeOptions, RangeScanner};

/// An iterator over a table's messages in the order of their keys' bytes, from
/// [`Snapshot::sorted`]. After an error it yields nothing more.
///
/// Each bound narrows it, and they all count before its first message only. With `index.ordered` it
/// costs about what it returns. Otherwise it reads the whole log, once for each 16 MiB or so of the
/// keys that it returns.
///
/// ```
#[doc = example_setup!(store)]
/// let config = store.create_topic("config", TopicConfig::default().index_ordered(true))?;
/// for key in ["db/user", "db/host", "ui/theme", "db/port"] {
///     config.put(key, "")?;
/// }
/// let snapshot = config.snapshot()?;
/// let page = snapshot.sorted().prefix("db/").limit(2).collect::<Result<Vec<_>>>()?;
/// assert_eq!(page[1].key(), Some(&b"db/port"[..]));
///
/// let mut rest = snapshot.sorted().prefix("db/").resume_after("db/port");
/// assert_eq!(rest.next().ok_or("no row")??.key(), Some(&b"db/user"[..]));
/// assert!(rest.next().is_none());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[must_use = "a scan does nothing until it is iterated"]
#[doc(alias = "range")]
pub struct SortedScan {
    options: RangeOptions,
    scanner: Option<RangeScanner>,
    /// Dropped last, so that the store stays open under the scanner.
    snapshot: Snapshot,
}

impl SortedScan {
    pub(super) fn new(snapshot: Snapshot) -> Self {
        Self { options: RangeOptions::default(), scanner: None, snapshot }
    }

    /// Only keys that start with `prefix`.
    pub fn prefix(mut self, prefix: impl AsRef<[u8]>) -> Self {
        self.options.keys.keep_prefix(prefix.as_ref());
        self
    }

    /// Only keys above `key`.
    pub fn after(mut self, key: impl AsRef<[u8]>) -> Self {
        self.options.keys.start_after(key.as_ref());
        self
    }

    /// Only `key`, and keys above it.
    pub fn at_or_after(mut self, key: impl AsRef<[u8]>) -> Self {
        self.options.keys.start_at(key.as_ref());
        self
    }

    /// Only keys below `key`.
    pub fn before(mut self, key: impl AsRef<[u8]>) -> Self {
        self.options.keys.end_before(key.as_ref());
        self
    }

    /// Only `key`, and keys below it.
    pub fn at_or_before(mut self, key: impl AsRef<[u8]>) -> Self {
        self.options.keys.end_at(key.as_ref());
        self
    }

    /// From the highest key to the lowest.
    pub fn reverse(mut self) -> Self {
        self.options.direction = Direction::Reverse;
        self
    }

    /// Goes on behind the last key of an earlier page, in whichever direction it reads.
    pub fn resume_after(mut self, key: impl AsRef<[u8]>) -> Self {
        self.options.resume_after = Some(key.as_ref().to_vec());
        self
    }

    /// At most this many messages. Under manual routing a key can have a row in several queues.
    /// The last key's rows then all come, even past the limit, so that the next page misses none.
    pub fn limit(mut self, rows: usize) -> Self {
        self.options.limit = Some(rows);
        self
    }
}

impl Iterator for SortedScan {
    type Item = Result<Message>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        let Self { options, scanner, snapshot } = self;
        let start = || RangeScanner::new(snapshot.inner.clone(), std::mem::take(options));
        scanner.get_or_insert_with(start).next()
    }
}

impl_debug!(SortedScan, |it| { topic: it.snapshot.topic.name() });
