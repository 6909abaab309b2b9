//! A watch and a view, each of which must come to the model's table.

use std::collections::BTreeMap;
use std::time::Duration;

use lastword::{ErrorKind, Message, Result, TableEvent, TableView, Watch};

use super::audience::Receipts;
use super::content::{Content, Key};
use super::oracle::Oracle;
use super::step::Name;
use super::world::World;

pub struct Mirror {
    view: TableView,
    watch: Watch,
    watched: BTreeMap<Key, Message>,
    receipts: Receipts,
}

/// An expiry is reported only by its tombstone.
fn check_rows<'a>(oracle: &Oracle, now: u64, messages: impl Iterator<Item = &'a Message>) {
    let row =
        |message: &Message| ((message.queue(), message.offset()), Content::of(message.as_ref()));
    let rows: BTreeMap<_, _> =
        messages.map(row).filter(|(_, content)| content.is_live(now)).collect();
    assert_eq!(rows, oracle.table(now).into_values().collect());
}

impl World {
    /// Opens a topic's watch and view, or brings them up to date. A fault is the end of them.
    pub(super) fn mirror(&mut self, name: Name) -> Result<()> {
        let (topic, faults) = (self.topic(name)?, self.disk.counts().faults);
        let mut mirror = match self.mirrors.remove(name) {
            Some(mirror) => mirror,
            None => {
                let (view, watch) = (topic.view()?, topic.watch().open()?);
                Mirror {
                    view,
                    watch,
                    watched: BTreeMap::new(),
                    receipts: Receipts::since(self.tick),
                }
            }
        };
        let (oracle, now) = (&self.topics[name], self.now());
        mirror.view.refresh()?;
        check_rows(oracle, now, mirror.view.messages()?.iter());
        match mirror.follow() {
            Err(error) if error.kind() == ErrorKind::PositionLost => {
                mirror.receipts.check_may_be_lost(oracle)
            }
            Ok(()) if self.disk.counts().faults == faults => {
                check_rows(oracle, now, mirror.watched.values());
                self.mirrors.insert(name, mirror);
            }
            followed => followed?,
        }
        Ok(())
    }
}

impl Mirror {
    fn follow(&mut self) -> Result<()> {
        while let Some(event) = self.watch.poll(Duration::ZERO)? {
            match event {
                TableEvent::Put(message) => {
                    let earlier =
                        self.watched.insert(message.key().unwrap().to_vec(), message.detach());
                    assert!(
                        earlier.is_none_or(|earlier| earlier.offset() < message.offset()),
                        "{message:?}"
                    );
                }
                TableEvent::Removed { key, .. } => _ = self.watched.remove(&key[..]),
                _ => {}
            }
        }
        Ok(())
    }
}
