//! Compares what a topic stores with its model, and demands a reason for each difference.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use lastword::{CleanupPolicy, Offsets, TopicConfig};

use super::content::Content;
use super::oracle::{Doubt, Entry, Log, Oracle, Place, Tick, Writer};
use super::step::Name;

/// What a scan of one queue found.
#[derive(Debug)]
pub struct Seen {
    pub ends: Offsets,
    pub messages: BTreeMap<u64, Content>,
    /// The undecided and aborted messages.
    pub hidden: BTreeMap<u64, Content>,
    /// The number of transactions that have no marker.
    pub open: usize,
}

/// What has happened since the last comparison that lets a topic differ.
#[derive(Clone, Copy, Debug, Default)]
pub struct Excuses {
    /// Maintenance or a compaction ran.
    pub maintained: bool,
    /// The one topic on which it ran, if it was not on all.
    pub only: Option<Name>,
    /// A write that met a full disk may have had any topic compacted, and its retention applied.
    pub made_room: bool,
    /// What was not synced may be lost.
    pub lost_cache: bool,
    /// A queue may have been unable to tell whether it lost any.
    pub may_skip: bool,
    /// The store was opened again, which decides every append of unknown outcome.
    pub restarted: bool,
}

impl Excuses {
    pub fn for_topic(self, name: Name) -> Self {
        let maintained = self.maintained && self.only.is_none_or(|only| only == name);
        Self { maintained: maintained || self.made_room, ..self }
    }
}

pub struct Judge<'a> {
    pub seen: &'a BTreeMap<u32, Seen>,
    pub excuses: Excuses,
    /// The true time, and how far the engine's clock is ahead of it.
    pub now: u64,
    pub clock_error: i64,
    pub tick: Tick,
}

pub fn has_aged(time: u64, age: Duration, now: u64) -> bool {
    u128::from(time) + age.as_millis() <= u128::from(now)
}

impl Judge<'_> {
    /// Panics unless the differences are allowed, and then takes them into the model.
    pub fn reconcile(&self, topic: &mut Oracle) {
        let mut unexplained = Vec::new();
        topic.note_markers();
        for (&queue, seen) in self.seen {
            let config = topic.config;
            self.resolve_doubts(topic.log(queue), seen, &config);
            unexplained.extend(self.adopt_strangers(queue, topic.log(queue), seen));
        }
        if self.excuses.lost_cache {
            self.seen.keys().rev().for_each(|&queue| self.forget_lost(topic, queue));
        }
        self.check_expiries(topic, &unexplained);
        let removed = self.removed(topic);
        let unseen_expiry = self.mark_gone(topic, &removed);
        for (&queue, seen) in self.seen {
            self.check_start(topic, queue, seen);
            check_hidden(queue, topic.log(queue), seen);
            self.check_end(queue, topic.log(queue), seen, unseen_expiry);
            for offset in std::mem::take(&mut topic.log(queue).found_gone) {
                assert!(!self.shows((queue, offset)), "a condition missed {queue}:{offset}");
            }
        }
    }

    /// A batch of unknown outcome counts whole if any of it shows.
    fn resolve_doubts(&self, log: &mut Log, seen: &Seen, config: &TopicConfig) {
        for doubt in std::mem::take(&mut log.doubts) {
            if doubt.writer != Writer::Plain {
                resolve_part(doubt, log, seen);
                continue;
            }
            let mut strangers =
                seen.messages.iter().filter(|(at, _)| !log.entries.contains_key(at));
            // Making room for a later part of its append may have compacted some or all of it.
            let (len, made_room) = (doubt.contents.len(), self.excuses.made_room);
            let firsts = &doubt.contents[..if made_room { len } else { 1 }];
            let place = |content| firsts.iter().position(|it| it == content);
            let shown = strangers.find_map(|(at, content)| Some(at - place(content)? as u64));
            match shown
                .or_else(|| made_room.then(|| self.unseen_place(&doubt, log, seen, config))?)
            {
                Some(offset) => log.insert(offset, doubt.contents, doubt.time),
                None if self.excuses.restarted => {}
                None => log.doubts.push(doubt),
            }
        }
    }

    /// Where a batch can have come and gone whole, among the tombstones of expiry. Then nothing is
    /// left of its keys but those tombstones, and it was trimmed or had no value that lasts.
    /// Nothing goes from behind an open transaction.
    fn unseen_place(
        &self,
        doubt: &Doubt,
        log: &Log,
        seen: &Seen,
        config: &TopicConfig,
    ) -> Option<u64> {
        let last: BTreeMap<_, _> = doubt.contents.iter().map(|it| (&it.key, it)).collect();
        let strangers = seen.messages.iter().filter(|(at, _)| !log.entries.contains_key(at));
        let has_expired = |key| last.get(&key).is_some_and(|it| it.has_expired(self.now));
        let strangers = strangers.map(|(_, it)| it);
        let expiries: Vec<_> =
            strangers.filter(|it| it.is_tombstone() && has_expired(&it.key)).collect();
        let mut shown = self.seen.values().flat_map(|seen| seen.messages.values());
        let is_left = shown.any(|it| last.contains_key(&it.key) && !expiries.contains(&it));
        let keeps_tombstones = config.cleanup_policy == CleanupPolicy::Delete
            || !config
                .delete_retention
                .max(config.min_compaction_lag)
                .max(config.history)
                .is_zero();
        let lasts = last.values().any(|it| {
            let is_replaced = expiries.iter().any(|tombstone| tombstone.key == it.key);
            it.is_live(self.now) || (keeps_tombstones && !is_replaced)
        });
        let (len, end) = (
            doubt.contents.len() as u64,
            if lasts { seen.ends.start } else { seen.ends.last_stable },
        );
        let is_unused = |at| !seen.messages.contains_key(&at) && !log.entries.contains_key(&at);
        let is_free = |first: &u64| (*first..first + len).all(is_unused);
        (log.audited..=end.checked_sub(len)?).find(is_free).filter(|_| !is_left)
    }

    /// Checks the messages that the model knows, and takes in the others, which must be expiries.
    fn adopt_strangers(&self, queue: u32, log: &mut Log, seen: &Seen) -> Vec<Place> {
        let mut strangers = Vec::new();
        for (&offset, content) in &seen.messages {
            if let Some(entry) = log.entries.get(&offset) {
                assert_eq!(*content, entry.content, "the message at {queue}:{offset} changed");
                assert!(entry.gone.is_none(), "{content:?} at {queue}:{offset} came back");
            } else {
                log.insert(
                    offset,
                    [content.clone()],
                    (content.timestamp - self.clock_error) as u64,
                );
                strangers.push((queue, offset));
            }
        }
        strangers
    }

    fn check_expiries(&self, topic: &Oracle, strangers: &[Place]) {
        if strangers.is_empty() {
            return;
        }
        let histories = topic.histories();
        let pairs = histories.values().flat_map(|history| history.windows(2));
        let is_expiry = |pair: &&[(Place, &Entry)]| {
            pair[0].1.content.has_expired(self.now) && pair[1].1.content.is_expiry
        };
        let expiries: BTreeSet<Place> = pairs.filter(is_expiry).map(|pair| pair[1].0).collect();
        for place @ (queue, offset) in strangers {
            let content = &topic.logs[queue].entries[offset].content;
            let explained = self.excuses.maintained && expiries.contains(place);
            assert!(explained, "nobody appended {content:?} at {queue}:{offset}");
        }
    }

    /// Drops the unsynced batches at the end of a queue that are missing for no other reason.
    fn forget_lost(&self, topic: &mut Oracle, queue: u32) {
        let (seen, log) = (&self.seen[&queue], topic.log(queue));
        let shown = seen.messages.last_key_value().map_or(0, |(offset, _)| offset + 1);
        let floor = log.durable.max(seen.ends.start).max(shown);
        if floor < log.end {
            log.losses.push((self.tick, floor));
        }
        let unsynced = log.entries.range(floor..);
        let batches: Vec<u64> =
            unsynced.filter(|(at, it)| **at == it.batch).map(|it| *it.0).collect();
        // A compaction may have synced and removed them just before the cut.
        for &batch in batches.iter().rev() {
            let explained = |place: &Place| place.0 != queue || place.1 < floor;
            // Then the queue still ends above them, apart from the 2³² offsets of each skip.
            let synced = self.excuses.maintained && (batch as u32) < seen.ends.end as u32;
            if synced && self.missing(topic).all(|it| it.1 || explained(&it.0)) {
                return;
            }
            topic.log(queue).entries.split_off(&batch);
        }
    }

    fn shows(&self, (queue, offset): Place) -> bool {
        self.seen[&queue].messages.contains_key(&offset)
    }

    /// The messages that were stored last time and are not now, each with whether it may be gone.
    fn missing(&self, topic: &Oracle) -> impl Iterator<Item = (Place, bool)> {
        let mut compactable = BTreeSet::new();
        if self.excuses.maintained && topic.compacts() {
            for history in topic.histories().values() {
                let mut uncovers = false;
                for (index, &(place, entry)) in history.iter().enumerate() {
                    let superseded = index + 1 < history.len();
                    if self.may_compact(topic, entry, superseded, uncovers)
                        && !self.is_history(topic, &history[index..])
                    {
                        compactable.insert(place);
                    }
                    uncovers |= !entry.content.is_tombstone() && self.shows(place);
                }
            }
        }
        let stored =
            topic.logs.iter().flat_map(|(&queue, log)| log.stored(0).map(move |it| (queue, it.0)));
        stored.filter(|place| !self.shows(*place)).map(move |place| {
            (place, place.1 < self.seen[&place.0].ends.start || compactable.contains(&place))
        })
    }

    fn may_compact(&self, topic: &Oracle, entry: &Entry, superseded: bool, uncovers: bool) -> bool {
        let outlived = |time| !uncovers && has_aged(time, topic.tombstone_retention(), self.now);
        let is_spent = match entry.content.deadline() {
            // Its tombstone can have come and gone unseen.
            Some(deadline) => entry.content.has_expired(self.now) && outlived(deadline as u64),
            None => entry.content.is_tombstone() && outlived(entry.time),
        };
        has_aged(entry.time, topic.config.min_compaction_lag, self.now) && (superseded || is_spent)
    }

    /// Whether the first of some messages of a key, which go up to its latest, must stay as history.
    fn is_history(&self, topic: &Oracle, messages: &[(Place, &Entry)]) -> bool {
        let (config, aged) =
            (&topic.config, |entry: &Entry, age| has_aged(entry.time, age, self.now));
        let [(_, entry), (_, successor), ..] = messages else { return false };
        // What follows a message may not have been synced, written or settled when it was the
        // latest, or may be in a descendant that had failed.
        let was_latest = |at: usize| {
            let is_new = |((queue, offset), _): &(Place, _)| {
                let log = &topic.logs[queue];
                *offset >= log.audited.min(log.durable)
            };
            messages.get(at + 1).is_none_or(|next @ ((queue, offset), _)| {
                let (log, has_moved) = (&topic.logs[queue], *queue != messages[at].0.0);
                (self.excuses.made_room && is_new(next))
                    || (self.excuses.may_skip && has_moved)
                    || !log.is_settled(*offset)
                    || (log.slack != 0 && next.1.settled == self.now)
            })
        };
        let is_deleted = messages.iter().enumerate().any(|(at, (_, it))| {
            let is_due = it.content.is_tombstone() && aged(it, topic.tombstone_retention());
            let has_tombstone = messages.get(at + 1).is_some_and(|next| next.1.content.is_expiry);
            (is_due && was_latest(at)) || (it.content.has_expired(self.now) && !has_tombstone)
        });
        let is_erased = config.max_compaction_lag.is_some_and(|lag| {
            let expired =
                entry.content.deadline().is_some_and(|it| has_aged(it as u64, lag / 2, self.now));
            expired || aged(successor, lag / 2)
        });
        let is_wanted =
            messages.len() <= config.history_versions as usize || !aged(successor, config.history);
        topic.keeps_history() && is_wanted && !is_deleted && !is_erased
    }

    fn removed(&self, topic: &Oracle) -> Vec<Place> {
        let judge = |(place @ (queue, offset), allowed): (Place, bool)| {
            let entry = &topic.logs[&queue].entries[&offset];
            assert!(
                allowed,
                "{entry:?} at {queue}:{offset} is lost at {}: {:?}",
                self.now, self.excuses
            );
            place
        };
        self.missing(topic).map(judge).collect()
    }

    /// Returns whether an expiry's tombstone may have come and gone unseen.
    fn mark_gone(&self, topic: &mut Oracle, removed: &[Place]) -> bool {
        let mut unseen_expiry = false;
        for &(queue, offset) in removed {
            let log = topic.log(queue);
            let entry = log.entries.get_mut(&offset).unwrap();
            entry.gone = Some(self.tick);
            unseen_expiry |= entry.content.has_expired(self.now);
            if entry.content.is_tombstone() {
                log.dropped.push((self.tick, offset));
            }
        }
        for (queue, log) in topic.logs.iter_mut().filter(|_| unseen_expiry) {
            let seen = &self.seen[queue];
            // A write that made room may have been acknowledged after such a tombstone.
            let mut unknown = (log.durable.min(log.audited)..seen.ends.end).rev();
            log.dropped
                .extend(unknown.find(|at| !log.entries.contains_key(at)).map(|at| (self.tick, at)));
        }
        unseen_expiry
    }

    fn check_start(&self, topic: &mut Oracle, queue: u32, seen: &Seen) {
        let log = &topic.logs[&queue];
        assert!(seen.ends.start >= log.start, "queue {queue}'s start fell to {}", seen.ends.start);
        let early = seen.messages.range(..seen.ends.start).next();
        assert!(early.is_none(), "queue {queue} shows {early:?} below its start");
        let passed = log.entries.range(log.start..seen.ends.start);
        for (offset, entry) in passed.filter(|(_, entry)| entry.gone == Some(self.tick)) {
            let config = &topic.config;
            let outlived = config.retention.is_some_and(|age| has_aged(entry.time, age, self.now));
            let retired = self.excuses.maintained
                && topic.deletes()
                && (outlived || config.retention_bytes.is_some());
            let compacted = self.excuses.maintained
                && topic.compacts()
                && self.is_garbage(topic, queue, *offset);
            assert!(
                retired || compacted || *offset < log.trimmed,
                "{entry:?} at {queue}:{offset} was trimmed"
            );
            let uncovers = !compacted && topic.has_stored_ancestors(queue);
            assert!(!uncovers, "queue {queue} was trimmed before its ancestors");
        }
        topic.log(queue).start = seen.ends.start;
    }

    /// Whether a message is one that compaction takes in the end.
    fn is_garbage(&self, topic: &Oracle, queue: u32, offset: u64) -> bool {
        let content = &topic.logs[&queue].entries[&offset].content;
        let latest = content.key.as_ref().and_then(|key| topic.latest(&topic.cell(queue, key)));
        !content.is_live(self.now) || latest.is_some_and(|(place, _)| place != (queue, offset))
    }

    fn check_end(&self, queue: u32, log: &mut Log, seen: &Seen, unseen_expiry: bool) {
        assert!(
            seen.ends.end >= log.end,
            "queue {queue}'s end fell from {} to {}",
            log.end,
            seen.ends.end
        );
        let may_skip = unseen_expiry || (log.relaxed && self.excuses.may_skip);
        // A relaxed queue may also write again the markers that it had shown, and has lost.
        let most = if log.relaxed && self.excuses.may_skip { log.markers } else { 0 } + log.slack;
        assert!(
            seen.ends.written - seen.ends.end <= most,
            "queue {queue} holds what readers cannot see"
        );
        assert!(
            may_skip || seen.ends.written <= log.end + log.slack,
            "queue {queue} skipped from {} to {}",
            log.end,
            seen.ends.end
        );
        log.adopt_ends(seen.ends, seen.open);
        log.audited = seen.ends.end;
        log.durable = log.durable.max(seen.ends.synced.min(seen.ends.end));
    }
}

/// A recovery decides about a transaction's batch at once, and nothing has compacted it since.
fn resolve_part(Doubt { contents, time, writer }: Doubt, log: &mut Log, seen: &Seen) {
    let find =
        |all: &BTreeMap<u64, Content>| all.iter().find(|it| *it.1 == contents[0]).map(|it| *it.0);
    match (writer, find(&seen.messages), find(&seen.hidden)) {
        (Writer::Transaction, Some(offset), _) => {
            log.insert(offset, contents.iter().cloned(), time);
            log.aborted.retain(|it| !contents.contains(it));
            log.durable = log.durable.max(offset + contents.len() as u64);
        }
        (Writer::Producer(producer), _, Some(offset)) => log.hold(producer, offset, contents, time),
        _ => {}
    }
}

/// Every message of an open transaction is stored and hidden, and else only aborted ones are hidden.
fn check_hidden(queue: u32, log: &mut Log, seen: &Seen) {
    for (offset, (_, entry)) in log.undecided.range(log.start..) {
        assert_eq!(seen.hidden.get(offset), Some(&entry.content), "undecided {queue}:{offset}");
    }
    let aborted = seen.hidden.iter().filter(|(offset, _)| !log.undecided.contains_key(offset));
    for (offset, content) in aborted.clone() {
        assert!(log.aborted.contains(content), "{content:?} at {queue}:{offset} is hidden");
    }
    log.aborted_stored = aborted.map(|(offset, _)| *offset).collect();
}
