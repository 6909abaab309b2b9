//! The rows of Raft's table. Keys and values are in postcard's encoding, and are a stored format.

use std::collections::BTreeMap;
use std::fmt::Display;

use lastword::{Bytes, ErrorKind, Store};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::super::super::peer::{Charter, Seen};
use super::super::super::{ClusterId, MemberId, Result};
use super::super::types::{Entry, LogId, RaftVote, Snapshot, SnapshotMeta};
use super::machine::Image;
use super::{Witness, witness};

pub(super) const TABLE: &str = "cluster";
pub(super) const FORMAT: u32 = 1;
/// Longer values are stored in parts, to stay below the limit on a message.
pub(super) const PART_BYTES: usize = 512 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) enum Key {
    /// The format, the generation and what was seen of peers. Every write has it.
    Head,
    Identity,
    Vote,
    Committed,
    Purged,
    /// A [`SnapshotHead`], which makes its parts the current ones.
    Snapshot,
    SnapshotPart {
        number: u64,
        part: u32,
    },
    Entry {
        index: u64,
        part: u32,
    },
}

/// A key, and its value or `None` to delete it.
pub(super) type Row = (Key, Option<Bytes>);
pub(super) type Head = (u32, u64, BTreeMap<MemberId, Seen>);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Identity {
    pub member: MemberId,
    /// `None` until the cluster is founded.
    pub charter: Option<Charter>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct SnapshotHead {
    pub number: u64,
    pub meta: SnapshotMeta,
}

#[derive(Default)]
pub struct Stored {
    pub identity: Option<Identity>,
    pub generation: u64,
    pub seen: BTreeMap<MemberId, Seen>,
    pub(super) vote: Option<RaftVote>,
    pub(super) committed: Option<LogId>,
    pub(super) purged: Option<LogId>,
    /// Each with its number of parts.
    pub(super) entries: BTreeMap<u64, (Entry, u32)>,
    pub(super) snapshot: Option<(u64, Snapshot, Image)>,
    /// The parts of snapshots that were never finished.
    pub(super) orphans: Vec<Key>,
}

pub enum Found {
    Intact(Box<Stored>),
    /// The store was in a cluster, but its table is damaged, gone or out of date.
    Lost {
        cluster: Option<ClusterId>,
        cause: String,
    },
}

pub(super) fn encode(value: &impl Serialize) -> Bytes {
    // Only a type with no known length can fail, and none is stored.
    postcard::to_stdvec(value).expect("stored types can be encoded").into()
}

pub(super) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> lastword::Result<T> {
    postcard::from_bytes(bytes).map_err(|error| damaged(format_args!("a row is invalid: {error}")))
}

pub(super) fn row(key: Key, value: &impl Serialize) -> Row {
    (key, Some(encode(value)))
}

pub(super) fn parts(bytes: &Bytes, key: impl Fn(u32) -> Key) -> impl Iterator<Item = Row> {
    let parts = (0..).zip(bytes.chunks(PART_BYTES));
    parts.map(move |(part, chunk)| (key(part), Some(bytes.slice_ref(chunk))))
}

fn damaged(text: impl Display) -> lastword::Error {
    lastword::Error::new(ErrorKind::Damaged, format!("the table {TABLE:?} is damaged: {text}"))
}

/// Whether the store is, or has been, a node of a cluster.
pub fn is_member(store: &Store) -> Result<bool> {
    Ok(match load(store)? {
        Found::Intact(stored) => stored.identity.is_some_and(|it| it.charter.is_some()),
        Found::Lost { .. } => true,
    })
}

/// Makes the store one that was never in a cluster, as far as Raft knows.
pub fn forget(store: &Store) -> Result {
    [TABLE, witness::TABLE].into_iter().try_for_each(|name| Ok(store.host_table(name)?.delete()?))
}

pub fn load(store: &Store) -> Result<Found> {
    let witness = match Witness::read(store) {
        Err(error) if error.kind() == ErrorKind::Damaged => {
            Some(Witness { cluster: None, is_lost: false })
        }
        read => read?,
    };
    let lost = |cause: &dyn Display| {
        Ok(Found::Lost { cluster: witness.and_then(|it| it.cluster), cause: cause.to_string() })
    };
    if witness.is_some_and(|it| it.is_lost) {
        return lost(&"its directory was found to be out of date or damaged");
    }
    match read(store) {
        Ok(stored) => {
            match (witness, stored.identity.as_ref().and_then(|it| it.charter.as_ref())) {
                (Some(_), None) => lost(&damaged("its rows are gone")),
                _ => Ok(Found::Intact(Box::new(stored))),
            }
        }
        Err(error) if error.kind() == ErrorKind::Damaged => lost(&error),
        Err(error) => Err(error.into()),
    }
}

fn read(store: &Store) -> lastword::Result<Stored> {
    let mut messages = store.host_table(TABLE)?.rows()?;
    // The format is checked before any other row is decoded.
    messages.sort_by(|a, b| a.key().cmp(&b.key()));
    let mut rows = BTreeMap::new();
    for message in &messages {
        let key = decode(message.key().unwrap_or_default())?;
        let value = message.value().unwrap_or_default();
        if key == Key::Head {
            check_format(decode(value)?)?;
        }
        rows.insert(key, value);
    }
    let mut stored = Stored::default();
    let (mut head, mut snapshot, mut entries) = (None, Vec::new(), BTreeMap::new());
    for (key, value) in rows {
        match key {
            Key::Head => (_, stored.generation, stored.seen) = decode::<Head>(value)?,
            Key::Identity => stored.identity = Some(decode(value)?),
            Key::Vote => stored.vote = Some(decode(value)?),
            Key::Committed => stored.committed = decode(value)?,
            Key::Purged => stored.purged = Some(decode(value)?),
            Key::Snapshot => head = Some(decode::<SnapshotHead>(value)?),
            Key::SnapshotPart { number, .. }
                if head.as_ref().is_some_and(|it| it.number == number) =>
            {
                snapshot.extend_from_slice(value);
            }
            Key::SnapshotPart { .. } => stored.orphans.push(key),
            Key::Entry { index, .. } => entries.entry(index).or_insert_with(Vec::new).push(value),
        }
    }
    for (index, parts) in entries {
        stored.entries.insert(index, (decode(&parts.concat())?, parts.len() as u32));
    }
    if let Some(SnapshotHead { number, meta }) = head {
        let image = decode(&snapshot)?;
        stored.snapshot = Some((number, Snapshot { meta, snapshot: snapshot.into() }, image));
    }
    match messages.is_empty() || stored.is_whole() {
        true => Ok(stored),
        false => Err(damaged("rows are missing")),
    }
}

fn check_format(format: u32) -> lastword::Result<()> {
    let text = || format!("the cluster's state has format {format}, which needs a later release");
    if format <= FORMAT {
        Ok(())
    } else {
        Err(lastword::Error::new(ErrorKind::Unsupported, text()))
    }
}

impl Stored {
    fn is_whole(&self) -> bool {
        let after = |id: Option<LogId>| id.map_or(0, |id| id.index + 1);
        let in_snapshot = after(self.snapshot.as_ref().and_then(|it| it.1.meta.last_log_id));
        let start = after(self.purged);
        let end = start + self.entries.len() as u64;
        self.identity.is_some()
            && start <= in_snapshot
            && self.entries.keys().copied().eq(start..end)
    }
}
