//! Reads, lookups and snapshots, each of which must agree with the model exactly.

use lastword::{ErrorKind, Messages, ReadOptions, Result, Scan, Snapshot};

use super::content::Content;
use super::oracle::{Log, Place, Table};
use super::ranges::{check_many, check_ranges, row};
use super::step::{Name, Read};
use super::world::World;

/// The most keys of a topic that are looked up one by one in one check.
const LOOK_UPS: usize = 48;

/// A snapshot and a read that are kept while the history goes on.
pub struct Held {
    pub name: Name,
    snapshot: Snapshot,
    table: Table,
    manual: bool,
    read: Option<(Messages, Vec<Content>)>,
}

fn check_scan<'a>(scan: Scan, expected: impl Iterator<Item = &'a (Place, Content)>) -> Result<()> {
    let mut rows = scan.map(|message| message.map(row)).collect::<Result<Vec<_>>>()?;
    let mut expected: Vec<_> = expected.cloned().collect();
    [&mut rows, &mut expected].into_iter().for_each(|rows| rows.sort_by_key(|row| row.0));
    assert_eq!(rows, expected, "a scan is not the table");
    Ok(())
}

/// Checks that a read holds every stored message that it has passed, and no other.
pub fn check_messages(log: &Log, asked: &Read, read: &Messages) {
    let (from, next) = (asked.offset, read.next_offset());
    let end = log.last_stable().max(from);
    let passed = log.stored(from).take_while(|(offset, _)| *offset < next);
    let wanted =
        passed.filter(|(_, content)| asked.tag.is_none() || content.tag.as_deref() == asked.tag);
    let expected: Vec<_> = wanted.map(|(offset, content)| (offset, content.clone())).collect();
    let got: Vec<_> = read.iter().map(|message| (message.offset(), Content::of(message))).collect();
    assert_eq!((got, read.end()), (expected, end), "{asked:?}");
    assert!(read.len() <= asked.max_messages && next <= end, "{asked:?} gave {read:?}");
    let first = log.stored(from).next().map_or(end, |(offset, _)| end.min(offset + 1));
    assert!(next >= first, "{asked:?} went only to {next}");
}

impl World {
    pub(super) fn check_read(&self, name: Name, queue: u32, asked: &Read) -> Result<()> {
        let options =
            ReadOptions::default().max_messages(asked.max_messages).max_bytes(asked.max_bytes);
        let options = asked.tag.map_or(options, |tag| options.tag(tag));
        let (log, read) =
            (&self.topics[name].logs[&queue], self.queue(name, queue)?.read(asked.offset, options));
        if asked.offset > log.end {
            assert_eq!(read.unwrap_err().end(), Some(log.end));
        } else {
            check_messages(log, asked, &read?);
        }
        Ok(())
    }

    /// The queue counts only under manual routing.
    pub(super) fn check_get(&self, name: Name, queue: u32, key: &[u8]) -> Result<()> {
        let oracle = &self.topics[name];
        let found = if oracle.is_manual() {
            self.queue(name, queue)?.get(key)
        } else {
            self.topic(name)?.get(key)
        };
        let expected = oracle.get(&oracle.cell(queue, key), self.now());
        assert_eq!(found?.map(row), expected, "get of {}", key.escape_ascii());
        self.check_past(
            name,
            queue,
            key,
            self.tick as usize + key.last().map_or(0, |it| *it as usize),
        )
    }

    pub(super) fn inspect(&self, name: Name, queue: u32, timestamp: i64) -> Result<()> {
        let (log, queue) = (&self.topics[name].logs[&queue], self.queue(name, queue)?);
        let offsets: Vec<u64> = log.stored(0).map(|(offset, _)| offset).collect();
        assert_eq!(
            queue.earliest()?,
            offsets.first().map_or(log.end, |it| *it).min(log.last_stable())
        );
        let at_time = log.stored(0).find(|(_, content)| content.timestamp >= timestamp);
        assert_eq!(queue.offset_for_time(timestamp)?, at_time.map(|(offset, _)| offset));
        let half = offsets.len() / 2;
        let middle = offsets.get(half).copied().unwrap_or(log.end);
        assert_eq!(queue.count(middle..log.end)?, (offsets.len() - half) as u64);
        let stats = queue.stats()?;
        assert!(stats.trouble.is_some() || stats.messages == offsets.len() as u64, "{stats:?}");
        Ok(())
    }

    fn freeze(&self, name: Name) -> Result<Held> {
        let (oracle, topic) = (&self.topics[name], self.topic(name)?);
        let read = topic
            .queues()?
            .last()
            .map(|queue| queue.read(0, ReadOptions::default()))
            .transpose()?;
        let read = read.map(|read| (read.clone(), read.iter().map(Content::of).collect()));
        let (table, manual) = (oracle.table(self.now()), oracle.is_manual());
        Ok(Held { name, snapshot: topic.snapshot()?, table, manual, read })
    }

    pub(super) fn hold(&mut self, name: Name) -> Result<()> {
        let held = self.freeze(name)?;
        self.note_moment(name, held.snapshot.checkpoint());
        self.held.push_back(held);
        Ok(())
    }

    pub(super) fn release(&mut self) -> Result<()> {
        self.held.pop_front().map_or(Ok(()), |held| held.check(self.tick as usize))
    }

    pub(super) fn check_tables(&self) {
        for (name, oracle) in &self.topics {
            let histories = oracle.histories();
            for (queue, key) in histories.keys().step_by(histories.len() / LOOK_UPS + 1) {
                self.check_get(name, queue.unwrap_or(0), key).unwrap();
            }
            let snapshot = self.topic(name).unwrap().snapshot().unwrap();
            let table = oracle.table(self.now());
            check_scan(snapshot.scan(), table.values()).unwrap();
            check_ranges(&snapshot, &table, self.tick as usize).unwrap();
            check_many(&table, |keys| self.topic(name)?.get_many(keys)).unwrap();
        }
    }
}

impl Held {
    fn check(&self, variant: usize) -> Result<()> {
        if let Some((read, contents)) = &self.read {
            assert!(
                read.iter().map(Content::of).eq(contents.iter().cloned()),
                "held bytes changed"
            );
        }
        check_scan(self.snapshot.scan(), self.table.values())?;
        check_ranges(&self.snapshot, &self.table, variant)?;
        check_many(&self.table, |keys| self.snapshot.get_many(keys))?;
        let prefixed = self.table.iter().filter(|((_, key), _)| key.starts_with(b"k1"));
        check_scan(self.snapshot.scan().prefix("k1"), prefixed.map(|(_, row)| row))?;
        for ((_, key), expected) in self.table.iter().take(LOOK_UPS) {
            let ambiguous =
                self.manual && self.table.keys().filter(|cell| cell.1 == *key).count() > 1;
            match self.snapshot.get(key) {
                Err(error) if ambiguous && error.kind() == ErrorKind::InvalidInput => {}
                found => assert_eq!((found?.map(row).as_ref(), ambiguous), (Some(expected), false)),
            }
        }
        Ok(())
    }
}
