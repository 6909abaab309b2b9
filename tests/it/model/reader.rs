//! Readers that save and resume. None may miss a delete, and none may be failed for nothing.

use std::collections::BTreeSet;

use lastword::{Checkpoint, ErrorKind, Position, ReadOptions, Result, TopicId};

use super::content::Key;
use super::look::check_messages;
use super::oracle::{Log, Oracle, Tick};
use super::step::{Name, Read};
use super::world::World;

const MOST_READERS: usize = 8;

pub struct Reader {
    name: Name,
    topic: TopicId,
    queue: u32,
    saved: Vec<u8>,
    began: Tick,
    /// When it began, no tombstone below this had an older value left.
    clean: u64,
    /// The keys that it believes to have a value.
    live: BTreeSet<Key>,
    /// The offset of the last message that it knows of.
    last: Option<u64>,
}

impl Reader {
    /// Whether anything has happened for which the contract lets a position be lost.
    fn may_be_lost(&self, log: &Log, offset: u64) -> bool {
        offset < log.start
            || log.losses.iter().any(|&(tick, from)| tick >= self.began && from < offset)
            || log
                .dropped
                .iter()
                .any(|&(tick, at)| tick >= self.began && at >= offset.max(self.clean))
    }

    fn check_may_go_on(&self, log: &Log, offset: u64) {
        let trimmed = log.entries.range(offset.min(log.start)..log.start).next();
        assert!(trimmed.is_none(), "a reader at {offset} went on past {trimmed:?}");
        let lost = self.last.filter(|last| !log.entries.contains_key(last));
        assert_eq!(lost, None, "a reader at {offset} went on after a message that it saw was lost");
    }

    /// For a reader who has caught up.
    fn check_no_delete_missed(&self, oracle: &Oracle) {
        let log = &oracle.logs[&self.queue];
        for key in &self.live {
            let ((queue, offset), entry) = oracle.latest(&oracle.cell(self.queue, key)).unwrap();
            // A sealed queue's values expire by a tombstone in its descendant.
            let deleted = entry.content.is_tombstone() || !log.sealed;
            let missed =
                queue == self.queue && offset >= log.start && entry.gone.is_some() && deleted;
            assert!(!missed, "a reader missed the end of {entry:?} at {queue}:{offset}");
        }
    }
}

impl World {
    fn add_reader(&mut self, name: Name, position: Position, live: BTreeSet<Key>) {
        let (oracle, queue) = (&self.topics[name], position.queue());
        let log = &oracle.logs[&queue];
        let last =
            log.stored(0).map(|(offset, _)| offset).take_while(|at| *at < position.offset()).last();
        let saved = Checkpoint::from(position).to_bytes();
        self.readers.push(Reader {
            name,
            topic: oracle.id,
            queue,
            saved,
            began: self.tick,
            clean: log.clean,
            live,
            last,
        });
        if self.readers.len() > MOST_READERS {
            self.readers.remove(0);
        }
    }

    pub(super) fn read_from_start(&mut self, name: Name) -> Result<()> {
        for queue in self.topic(name)?.queues()? {
            self.add_reader(name, queue.position(0)?, BTreeSet::new());
        }
        Ok(())
    }

    pub(super) fn read_from_snapshot(&mut self, name: Name) -> Result<()> {
        let table = self.topics[name].stable_table(self.now());
        for position in self.topic(name)?.snapshot()?.checkpoint().positions() {
            assert_eq!(position.offset(), self.topics[name].logs[&position.queue()].last_stable());
            let rows = table.iter().filter(|(_, ((queue, _), _))| *queue == position.queue());
            self.add_reader(name, position, rows.map(|((_, key), _)| key.clone()).collect());
        }
        Ok(())
    }

    pub(super) fn resume(&mut self, index: usize, max_messages: usize) -> Result<()> {
        let Reader { name, queue, .. } = self.readers[index];
        let goes_on = match self.queue(name, queue) {
            Ok(queue) => self.read_on(index, &queue, max_messages)?,
            Err(_) => false,
        };
        if !goes_on {
            self.readers.remove(index);
        }
        Ok(())
    }

    fn read_on(
        &mut self,
        index: usize,
        queue: &lastword::Queue,
        max_messages: usize,
    ) -> Result<bool> {
        let reader = &mut self.readers[index];
        let mut position = Checkpoint::from_bytes(&reader.saved)?.get(reader.queue).unwrap();
        let (oracle, offset) = (&self.topics[reader.name], position.offset());
        let log = &oracle.logs[&reader.queue];
        let read =
            queue.read_from(&mut position, ReadOptions::default().max_messages(max_messages));
        let refusal = read.as_ref().err().map(lastword::Error::kind);
        if oracle.id != reader.topic || log.born > reader.began {
            let refused =
                matches!(refusal, Some(ErrorKind::InvalidInput | ErrorKind::PositionLost));
            // One who had read nothing of a dropped queue loses nothing in its successor.
            assert!(refused || (offset == 0 && oracle.id == reader.topic), "{read:?}");
            return Ok(false);
        }
        if refusal == Some(ErrorKind::PositionLost) {
            assert!(reader.may_be_lost(log, offset), "{read:?}");
            return Ok(false);
        }
        let read = read?;
        reader.check_may_go_on(log, offset);
        check_messages(
            log,
            &Read { offset, max_messages, max_bytes: usize::MAX, tag: None },
            &read,
        );
        for message in &read {
            reader.last = Some(message.offset());
            match (message.key(), message.value()) {
                (Some(key), Some(_)) => _ = reader.live.insert(key.to_vec()),
                (Some(key), None) => _ = reader.live.remove(key),
                (None, _) => {}
            }
        }
        if read.is_caught_up() {
            reader.check_no_delete_missed(oracle);
        }
        reader.saved = Checkpoint::from(position).to_bytes();
        Ok(true)
    }
}
