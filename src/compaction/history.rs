//! Which superseded messages stay as their key's history: `history.versions` and `history.ms`.
//!
//! Dedup and the estimate of garbage both go through each key's messages from the newest, and ask a
//! [`HistoryPolicy`] about each. Ages are turned into offsets first, so that needs no append time.

use std::time::Duration;

use super::tombstones;
use crate::config::TopicConfig;
use crate::error::Result;
use crate::segment::LogSlice;
use crate::time::Now;

#[derive(Clone, PartialEq, Eq)]
pub(crate) struct HistoryPolicy {
    pub(super) versions: u32,
    /// One for each queue of the family.
    queues: Vec<Horizons>,
}

/// The offsets in one queue at which its messages have reached the ages that matter.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Horizons {
    /// From here on a message is younger than `history.ms`, and keeps the one that it replaced.
    young_from: u64,
    /// Below this, the erasure deadline allows a message to keep nothing.
    erase_below: u64,
    /// Below this a tombstone is due, and its key's history goes with it.
    due_below: u64,
}

/// A message, by its queue's place in the family and its offset.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub queue: u32,
    pub offset: u64,
}

/// What is known of a key from its newer messages.
#[derive(Clone, Copy)]
pub(super) struct KeyState {
    count: u32,
    /// The oldest of them, which is the successor of the next.
    pub successor: Place,
    /// The latest, if that is a tombstone.
    pub tombstone: Option<Place>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Verdict {
    Keep,
    /// Neither setting asks for it any more.
    Outdated,
    /// Its key's tombstone is due.
    Deleted,
    /// A setting asks for it, but the erasure deadline overrides that.
    Erased,
}

/// How long history may outlast its replacement under an erasure deadline. The erasure starts a
/// quarter of the deadline later, so that each pass has a quarter's worth to remove.
pub(super) fn erasure_age(config: &TopicConfig) -> Option<Duration> {
    config.erasure_lag().filter(|_| config.keeps_history()).map(|lag| lag / 2)
}

impl HistoryPolicy {
    /// For a family whose messages are in `queues`. `None` if it keeps no history.
    pub(super) fn new<'a>(
        queues: impl Iterator<Item = LogSlice<'a>>,
        config: &TopicConfig,
        now: &Now,
    ) -> Result<Option<Self>> {
        if !config.keeps_history() {
            return Ok(None);
        }
        let horizons = |slice: LogSlice<'_>| {
            Ok(Horizons {
                young_from: slice.aged_below(config.history, now)?,
                erase_below: erasure_age(config).map_or(Ok(0), |age| slice.aged_below(age, now))?,
                due_below: slice.aged_below(tombstones::min_age(config), now)?,
            })
        };
        Ok(Some(Self {
            versions: config.history_versions,
            queues: queues.map(horizons).collect::<Result<_>>()?,
        }))
    }

    /// The fate of the message before those of `newer`.
    #[inline]
    pub(super) fn judge(&self, newer: &KeyState) -> Verdict {
        let horizons = |place: Place| &self.queues[place.queue as usize];
        let KeyState { count, successor, tombstone } = *newer;
        if tombstone.is_some_and(|it| it.offset < horizons(it).due_below) {
            Verdict::Deleted
        } else if count >= self.versions && successor.offset < horizons(successor).young_from {
            Verdict::Outdated
        } else if successor.offset < horizons(successor).erase_below {
            Verdict::Erased
        } else {
            Verdict::Keep
        }
    }
}

impl KeyState {
    pub(super) const LEN: usize = 28;

    /// After a key's latest message.
    #[inline]
    pub(super) fn new(latest: Place, is_tombstone: bool) -> Self {
        Self { count: 1, successor: latest, tombstone: is_tombstone.then_some(latest) }
    }

    /// After the next older message too.
    #[inline]
    pub(super) fn after(self, older: Place) -> Self {
        Self { count: self.count.saturating_add(1), successor: older, ..self }
    }

    /// As the value of a key map.
    #[inline]
    pub(super) fn to_bytes(self) -> [u8; Self::LEN] {
        let tombstone = self.tombstone.unwrap_or(Place { queue: u32::MAX, offset: 0 });
        let mut bytes = [0; Self::LEN];
        bytes[..4].copy_from_slice(&self.count.to_le_bytes());
        for (place, out) in [self.successor, tombstone].iter().zip(bytes[4..].chunks_mut(12)) {
            out[..4].copy_from_slice(&place.queue.to_le_bytes());
            out[4..].copy_from_slice(&place.offset.to_le_bytes());
        }
        bytes
    }

    #[inline]
    pub(super) fn from_bytes(bytes: &[u8]) -> Self {
        let number = |at: usize| u32::from_le_bytes(bytes[at..].as_chunks().0[0]);
        let offset = |at: usize| u64::from_le_bytes(bytes[at..].as_chunks().0[0]);
        let place = |at: usize| Place { queue: number(at), offset: offset(at + 4) };
        let tombstone = Some(place(16)).filter(|it| it.queue != u32::MAX);
        Self { count: number(0), successor: place(4), tombstone }
    }
}

/// What the verdicts of a dedup have come to so far, for one queue of the family.
#[derive(Clone, Copy)]
pub(super) struct QueueVerdicts {
    /// Its first message that has replaced one that is kept.
    pub first_keeper: u64,
    /// Its first tombstone whose key has older messages that are kept.
    pub first_kept_delete: u64,
    /// Above all its messages that have replaced one that may go.
    pub successors_end: u64,
    /// Above all its tombstones whose keys' histories may go.
    pub tombstones_end: u64,
    /// Above all its messages that have replaced one that goes for the erasure deadline alone.
    pub erasers_end: u64,
}

impl QueueVerdicts {
    pub(super) const NONE: Self = Self {
        first_keeper: u64::MAX,
        first_kept_delete: u64::MAX,
        successors_end: 0,
        tombstones_end: 0,
        erasers_end: 0,
    };
}

/// A policy, with the verdicts that a dedup has reached under it.
pub(crate) struct HistoryJudge {
    pub(super) policy: HistoryPolicy,
    pub(super) verdicts: Vec<QueueVerdicts>,
}

impl HistoryJudge {
    pub(super) fn new(policy: HistoryPolicy) -> Self {
        Self { verdicts: vec![QueueVerdicts::NONE; policy.queues.len()], policy }
    }

    /// Whether the message before those of `newer` is kept. One that has been expired for too long
    /// is not, however late its tombstone came.
    #[inline]
    pub(super) fn keeps(&mut self, newer: &KeyState, is_overdue: bool) -> bool {
        let verdict = match self.policy.judge(newer) {
            Verdict::Keep if is_overdue => Verdict::Erased,
            verdict => verdict,
        };
        let mut note = |place: Place, field: fn(&mut QueueVerdicts) -> &mut u64| {
            let known = field(&mut self.verdicts[place.queue as usize]);
            let is_kept = verdict == Verdict::Keep;
            *known =
                if is_kept { place.offset.min(*known) } else { (place.offset + 1).max(*known) };
        };
        match (verdict, newer.tombstone) {
            (Verdict::Keep, Some(tombstone)) => note(tombstone, |it| &mut it.first_kept_delete),
            (Verdict::Deleted, Some(tombstone)) => note(tombstone, |it| &mut it.tombstones_end),
            (Verdict::Erased, _) => note(newer.successor, |it| &mut it.erasers_end),
            _ => {}
        }
        match verdict {
            Verdict::Keep => note(newer.successor, |it| &mut it.first_keeper),
            _ => note(newer.successor, |it| &mut it.successors_end),
        }
        verdict == Verdict::Keep
    }
}
