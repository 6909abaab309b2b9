//! Keys' histories, and their values at earlier moments. An answer may be refused, but never wrong.

use lastword::{AsOf, Checkpoint, CleanupPolicy, Durability, ErrorKind, Result};

use super::judge::has_aged;
use super::oracle::{Entry, Oracle, Place};
use super::ranges::row;
use super::step::Name;
use super::time::ClockFaults;
use super::world::World;

/// The most moments of a topic that are remembered.
const MOMENTS: usize = 12;

impl Oracle {
    /// Whether its settings, and nothing else, have decided what is left of its past.
    fn is_undisturbed(&self) -> bool {
        let config = &self.config;
        !self.is_altered
            && (config.cleanup_policy, config.durability)
                == (CleanupPolicy::Compact, Durability::Sync)
            && config.max_compaction_lag.is_none()
            && self.logs.values().all(|log| log.trimmed == 0)
    }
}

impl World {
    /// Remembers this moment, to ask for it later.
    pub(super) fn note_moment(&mut self, name: Name, checkpoint: Checkpoint) {
        let (now, moments) = (self.now(), &mut self.topics.get_mut(name).unwrap().moments);
        if moments.len() == MOMENTS {
            moments.remove(MOMENTS / 2);
        }
        moments.push((now, checkpoint));
    }

    /// The queue counts only under manual routing. `variant` picks the moment.
    pub(super) fn check_past(
        &self,
        name: Name,
        queue: u32,
        key: &[u8],
        variant: usize,
    ) -> Result<()> {
        let (oracle, topic) = (&self.topics[name], self.topic(name)?);
        let queue = if oracle.is_manual() { topic.queue(queue)? } else { topic.queue_for(key)? };
        let history = oracle.history(&oracle.cell(queue.number(), key));
        let stored = history.iter().rev().filter(|(_, entry)| entry.gone.is_none());
        let stored: Vec<_> = stored.map(|(place, entry)| (*place, entry.content.clone())).collect();
        let found = queue.history(key)?.map(|it| it.map(row)).collect::<Result<Vec<_>>>()?;
        assert_eq!(found, stored, "the history of {}", key.escape_ascii());
        assert_eq!(queue.latest(key)?.map(row).as_ref(), stored.first());

        let now = self.now();
        let check = |moment: AsOf<'_>, time: u64, is_before: &dyn Fn(Place, &Entry) -> bool| {
            let (before, after) =
                history.split_at(history.partition_point(|it| is_before(it.0, it.1)));
            let found = match queue.get_as_of(key, moment) {
                Err(error) if error.kind() == ErrorKind::HistoryLost => {
                    let config = &oracle.config;
                    let is_plain = |(_, it): &(_, &Entry)| it.content.is_live(now);
                    let is_version = after.len() < config.history_versions as usize
                        && !before.is_empty()
                        && history[before.len() - 1..].iter().all(is_plain);
                    // A checkpoint that an open transaction held back is older than its moment.
                    let logs = oracle.logs.iter();
                    let later = logs.flat_map(|(queue, log)| {
                        log.entries.iter().filter(|(offset, it)| !is_before((*queue, **offset), it))
                    });
                    let since = later.map(|(_, entry)| entry.time).fold(time, u64::min);
                    let is_promised = is_version || !has_aged(since, config.history, now);
                    assert!(!(is_promised && oracle.is_undisturbed()), "{moment:?} of {history:?}");
                    return Ok(());
                }
                found => found?.map(row),
            };
            let value = before.last().filter(|(_, entry)| match moment {
                AsOf::Time(_) => entry.content.is_live(time),
                _ => !entry.content.is_tombstone(),
            });
            // Its tombstone of expiry may have come and gone unseen.
            let is_unseen =
                value.is_some_and(|(_, it)| it.gone.is_some() && it.content.has_expired(time));
            let expected = value.map(|(place, entry)| (*place, entry.content.clone()));
            assert!(
                found == expected || (found.is_none() && is_unseen),
                "{found:?} as of {moment:?} of {history:?}"
            );
            Ok(())
        };
        if let Some((time, checkpoint)) = oracle.moments.get(variant % (oracle.moments.len() + 1)) {
            let reached = |queue| checkpoint.get(queue).map_or(0, |position| position.offset());
            check(AsOf::Checkpoint(checkpoint), *time, &|(queue, offset), _| {
                offset < reached(queue)
            })?;
        }
        // Around the append of one of the key's messages. The present depends on the clock's trust.
        let time = history.get(variant % (history.len() + 1)).map_or(now, |(_, entry)| entry.time);
        let time = time.min(now - 1) - variant as u64 % 2;
        if self.setup.clock_faults == ClockFaults::None {
            check(AsOf::Time(time as i64), time, &|_, entry| entry.time <= time)?;
        }
        Ok(())
    }
}
