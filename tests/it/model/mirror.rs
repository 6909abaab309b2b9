//! A watch and a view, each of which must come to the model's table.

use std::collections::BTreeMap;

use lastword::{ErrorKind, Message, RemovalReason, Result, Store, TableEvent, TableView};

use super::audience::Receipts;
use super::content::{Content, Key};
use super::futures::AnyWatch;
use super::oracle::Oracle;
use super::step::Name;
use super::world::World;

pub struct Mirror {
    view: TableView,
    watch: AnyWatch,
    watched: BTreeMap<Key, Message>,
    receipts: Receipts,
}

/// An expiry is reported only by its tombstone.
fn check_rows<'a>(oracle: &Oracle, now: u64, messages: impl Iterator<Item = &'a Message>) {
    let row =
        |message: &Message| ((message.queue(), message.offset()), Content::of(message.as_ref()));
    let rows: BTreeMap<_, _> =
        messages.map(row).filter(|(_, content)| content.is_live(now)).collect();
    assert_eq!(rows, oracle.stable_table(now).into_values().collect());
}

/// `value` is the last one that the watch has given for the key.
fn check_reason(oracle: &Oracle, key: &[u8], value: Option<Message>, reason: RemovalReason) {
    let history = oracle.history(&(None, key.to_vec()));
    let is_later = |offset| value.as_ref().is_none_or(|value| value.offset() < offset);
    let mut later =
        history.iter().filter(|((_, offset), _)| is_later(*offset)).map(|it| &it.1.content);
    let holds = match reason {
        RemovalReason::Deleted => later.any(|it| it.is_tombstone() && !it.is_expiry),
        RemovalReason::Expired => later.any(|it| it.is_expiry),
        RemovalReason::Trimmed => {
            value.as_ref().is_some_and(|it| it.offset() < oracle.logs[&it.queue()].start)
        }
        _ => false,
    };
    assert!(holds, "{reason:?} after {value:?} in {history:?}");
}

impl World {
    /// Opens a topic's watch and view, or brings them up to date. A fault is the end of them.
    pub(super) fn mirror(&mut self, name: Name) -> Result<()> {
        let (topic, faults) = (self.topic(name)?, self.disk.counts().faults);
        let mut mirror = match self.mirrors.remove(name) {
            Some(mirror) => mirror,
            None => {
                let (view, watch) =
                    (topic.view()?, AnyWatch::new(topic.watch().open()?, self.setup.is_async));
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
        match mirror.follow(self.store(), oracle) {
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
    fn follow(&mut self, store: &Store, oracle: &Oracle) -> Result<()> {
        while let Some(event) = self.watch.next(store)? {
            match event {
                TableEvent::Put(message) => {
                    let earlier =
                        self.watched.insert(message.key().unwrap().to_vec(), message.detach());
                    assert!(
                        earlier.is_none_or(|earlier| earlier.offset() < message.offset()),
                        "{message:?}"
                    );
                }
                TableEvent::Removed { key, reason, .. } => {
                    let value = self.watched.remove(&key[..]);
                    check_reason(oracle, &key, value, reason);
                }
                _ => {}
            }
        }
        Ok(())
    }
}
