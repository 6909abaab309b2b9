//! A topic's table, frozen.

use std::fmt;
use std::sync::Arc;

use super::layout::Layout;
use super::{Scan, Topic};
use crate::error::Result;
use crate::message::Message;
use crate::queue::{Checkpoint, Pin};
use crate::time::{Now, Trust};

/// A topic's table as it stood at one moment, unchanged by later writes, expiry and compaction.
///
/// It holds every write that was committed before it was taken, and each queue stands between
/// two batches. Across queues it is not one instant: of two writes to different queues that
/// overlap the call, it may hold the later and not the earlier.
///
/// It copies nothing, but while it is open the files that it needs stay on disk and newer
/// tombstones are not dropped, so do not keep one for long. Clones share it.
///
/// ```
/// # use lastword::{Store, TopicConfig};
/// # let dir = tempfile::tempdir()?;
/// # let store = Store::open(dir.path())?;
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
pub struct Snapshot(pub(super) Arc<Frozen>);

pub(super) struct Frozen {
    /// One for each queue of the layout.
    pub pins: Vec<Pin>,
    pub layout: Arc<Layout>,
    pub now: Now,
    pub topic: Topic,
}

impl Snapshot {
    pub(super) fn take(topic: &Topic) -> Result<Self> {
        let core = &topic.core;
        core.members()
            .iter()
            .for_each(|member| member.log.serve_look_ups(member.log.current().keys.take_lagging()));
        core.consistently(|layout| {
            let pins =
                layout.members.iter().map(|member| member.log.pin()).collect::<Result<_>>()?;
            // The time is read last, so that it knows the period of every message.
            let now = core.dir.env.now();
            Ok(Self(Arc::new(Frozen { pins, layout: layout.clone(), now, topic: topic.clone() })))
        })
    }

    /// The message that held the key's value, as [`Topic::get`] would have given it.
    pub fn get(&self, key: impl AsRef<[u8]>) -> Result<Option<Message>> {
        let (Frozen { pins, layout, now, topic }, key) = (&*self.0, key.as_ref());
        let env = &topic.core.dir.env;
        let hash = env.hasher.hash(key);
        self.0.checked(topic.core.value(
            layout,
            key,
            |index, message| pins[index].view.version.is_live(message, now),
            |index| pins[index].view.keyed().find(env, hash, key),
        ))
    }

    /// Under manual routing, the key's value in each queue that has one.
    pub(crate) fn get_in_each_queue(&self, key: &[u8]) -> Result<Vec<Message>> {
        let Frozen { pins, now, topic, .. } = &*self.0;
        let env = &topic.core.dir.env;
        let value = |Pin { log, view }: &Pin| {
            let found = view.keyed().find(env, env.hasher.hash(key), key)?;
            let found = found.map(|found| found.into_message(log.number));
            Ok(found.filter(|message| view.version.is_live(message, now)))
        };
        self.0.checked(pins.iter().filter_map(|pin| value(pin).transpose()).collect())
    }

    /// The wall time by which it takes values for expired, if for some that is not proven.
    pub(crate) fn unproven_time(&self) -> Option<i64> {
        let Frozen { pins, now, .. } = &*self.0;
        let segments = pins.iter().flat_map(|pin| pin.view.version.segments.iter());
        let hides_values = segments.map(|segment| segment.summary()).any(|summary| {
            let passed = || {
                *now.expiry_cutoffs(summary.first_time..=summary.last_time, Trust::Visible).end()
            };
            summary.min_expiry.is_some_and(|deadline| deadline <= passed())
        });
        let shown = now.trusted_wall(Trust::Visible);
        (hides_values && shown > now.trusted_wall(Trust::Confirmed)).then_some(shown)
    }

    /// The latest message of every live key, in no promised order. It holds no keys in memory.
    pub fn scan(&self) -> Scan {
        Scan::new(self.0.clone())
    }

    /// Where it stands: reading on from here gives every later change, and nothing twice.
    pub fn checkpoint(&self) -> Checkpoint {
        let mut checkpoint = Checkpoint::empty(self.0.topic.id());
        for Pin { log, view } in &self.0.pins {
            // The positions are this topic's, so none is refused.
            _ = checkpoint.set(log.position_in(view, view.end));
        }
        checkpoint
    }
}

impl Frozen {
    /// A snapshot's files go with its topic, its queues or its store's close, which is no damage.
    pub(super) fn checked<T>(&self, result: Result<T>) -> Result<T> {
        result
            .map_err(|error| self.pins.iter().find_map(|pin| pin.log.view().err()).unwrap_or(error))
    }
}

impl fmt::Debug for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Snapshot").field("topic", &self.0.topic.name()).finish_non_exhaustive()
    }
}
