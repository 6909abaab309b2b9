//! Groups and their offsets, as the messages of a compacted topic and as an export.
//!
//! ```text
//! key    0 | group                    value  framed: auto-created | idle since?
//! key    1 | group | topic | queue    value  framed: topic id 16 | time | metadata | positions | [info]
//!
//! info   is a position 1 | commit state v | [sentinel v] | position of a missed delete?
//! ```
//!
//! The info is an ignorable feature, and in an export it follows the last offset. Without it a
//! record counts as a committed bare offset, which errs toward keeping tombstones. A release that
//! ignores it takes a starting position for a commit, and so repeats messages but skips none.

use std::collections::BTreeMap;

use super::checkpoint::StoredPosition;
use super::retime::{Retimed, SenderClock};
use super::wire::{Put, Reader, require, wire_struct, wire_value};
use super::{DecodeError, DecodeResult, envelope};
use crate::config::TopicId;

const RECORD: [u8; 4] = *b"LWgr";
const EXPORT: [u8; 4] = *b"LWgx";
const META_KEY: u64 = 0;
const OFFSET_KEY: u64 = 1;
const HAS_INFO: u32 = 1;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct GroupMeta {
    pub auto_created: bool,
    /// When the group was last used. `None` while it is in use, and therefore also after a crash.
    pub idle_since: Option<u64>,
}

/// What a group has committed for one queue.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct CommittedOffset {
    pub topic: TopicId,
    pub time: u64,
    pub metadata: String,
    /// Usually one position for the whole queue. Where tasks share a merged queue, there is one for
    /// the key range of each original queue that was merged into it.
    pub key_ranges: Vec<Option<StoredPosition>>,
    pub info: OffsetInfo,
}

/// How to interpret the positions of a [`CommittedOffset`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct OffsetInfo {
    pub kind: OffsetKind,
    pub state: CommitState,
    /// The position at which the group missed a delete. Later bare commits preserve it.
    pub missed_delete: Option<StoredPosition>,
}

/// What a group's readers commit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum OffsetKind {
    /// A bare offset. Such readers cannot be told to rebuild, so tombstones are kept for them.
    #[default]
    Bare,
    /// A full position, which fails its reader if that has missed a delete.
    Position,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum CommitState {
    /// The position was committed.
    #[default]
    Committed,
    /// Nothing was committed. The position is where the group began to read.
    Begun,
    /// This negative offset was committed. The position is where the group was before.
    Sentinel(i64),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct StoredGroup {
    pub meta: GroupMeta,
    /// By the topic's name, then by queue.
    pub offsets: BTreeMap<String, BTreeMap<u32, CommittedOffset>>,
}

/// One change to a group, stored as one message. `None` is stored as a tombstone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum GroupEdit {
    Meta(Option<GroupMeta>),
    Offset { topic: String, queue: u32, committed: Option<CommittedOffset> },
}

impl GroupEdit {
    /// The key and the value of its message.
    pub(crate) fn encode(&self, group: &str) -> (Vec<u8>, Option<Vec<u8>>) {
        let mut key = Vec::new();
        key.put_varint(if matches!(self, Self::Meta(_)) { META_KEY } else { OFFSET_KEY });
        key.put_bytes(group.as_bytes());
        let value = match self {
            Self::Meta(meta) => meta.map(|meta| envelope::encode(RECORD, |out| out.put(&meta))),
            Self::Offset { topic, queue, committed } => {
                key.put(topic);
                key.put(queue);
                committed.as_ref().map(|committed| {
                    envelope::encode_with_flags(RECORD, HAS_INFO, |out| {
                        out.put(committed);
                        out.put(&committed.info);
                    })
                })
            }
        };
        (key, value)
    }

    /// Decodes a message into the group's name and the change.
    pub(crate) fn decode<'a>(key: &'a [u8], value: &[u8]) -> DecodeResult<(&'a str, Self)> {
        let mut key = Reader(key);
        let (mut value, flags) = envelope::decode_with_flags(RECORD, value)?;
        let (kind, group) = (key.varint()?, key.text()?);
        let edit = match kind {
            META_KEY => Self::Meta(Some(value.get()?)),
            OFFSET_KEY => {
                let (topic, queue) = key.get()?;
                let mut committed: CommittedOffset = value.get()?;
                committed.finish_decode(&mut value, flags, queue)?;
                Self::Offset { topic, queue, committed: Some(committed) }
            }
            _ => return Err(DecodeError::Malformed("the kind of its key is unknown")),
        };
        Ok((group, edit))
    }
}

wire_struct!(GroupMeta { auto_created, idle_since });
wire_struct!(CommittedOffset { topic, time, metadata, key_ranges } skip info);
wire_struct!(OffsetInfo { kind, state, missed_delete });
wire_struct!(StoredGroup { meta, offsets });

wire_value!(OffsetKind, |out, kind| out.put(&(*kind == Self::Position)), |reader| {
    Ok(if reader.flag()? { Self::Position } else { Self::Bare })
});

wire_value!(
    CommitState,
    |out, state| match *state {
        Self::Committed => out.put_varint(0),
        Self::Begun => out.put_varint(1),
        Self::Sentinel(offset) => out.put(&(2u32, offset)),
    },
    |reader| match reader.varint()? {
        0 => Ok(Self::Committed),
        1 => Ok(Self::Begun),
        2 => reader.get().map(Self::Sentinel),
        _ => Err(DecodeError::Malformed("an offset's stage is unknown")),
    }
);

impl CommittedOffset {
    /// An offset with one position for the whole queue, and no metadata.
    pub(crate) fn new(
        topic: TopicId,
        time: u64,
        position: StoredPosition,
        info: OffsetInfo,
    ) -> Self {
        Self { topic, time, metadata: String::new(), key_ranges: vec![Some(position)], info }
    }

    /// Completes a decoded offset of `queue` with its info, if `flags` say that one follows.
    fn finish_decode(
        &mut self,
        reader: &mut Reader<'_>,
        flags: u32,
        queue: u32,
    ) -> DecodeResult<()> {
        if flags & HAS_INFO != 0 {
            self.info = reader.get()?;
        }
        require(self.key_ranges.iter().any(Option::is_some), "an offset is missing")?;
        let mut positions = self.key_ranges.iter().chain([&self.info.missed_delete]).flatten();
        require(positions.all(|it| it.queue == queue), "an offset is another queue's")
    }
}

impl StoredGroup {
    pub(crate) fn export(&self, name: &str, clock: Option<SenderClock>) -> Vec<u8> {
        envelope::encode_with_flags(EXPORT, HAS_INFO, |out| {
            out.put_bytes(name.as_bytes());
            out.put(self);
            self.entries().for_each(|(.., committed)| out.put(&committed.info));
            SenderClock::encode_last(clock, out);
        })
    }

    /// Decodes an export into the group's name, the group, and the sender's clock.
    pub(crate) fn import(bytes: &[u8]) -> DecodeResult<(&str, Self, Option<SenderClock>)> {
        let (reader, flags) = &mut envelope::decode_with_flags(EXPORT, bytes)?;
        let (name, mut group): (_, Self) = (reader.text()?, reader.get()?);
        for (queue, committed) in group.offsets.values_mut().flatten() {
            committed.finish_decode(reader, *flags, *queue)?;
        }
        Ok((name, group, SenderClock::decode_last(reader)?))
    }

    /// Maps the group's times onto another store's timeline.
    pub(crate) fn retimed(mut self, retime: impl Fn(u64) -> Retimed) -> Self {
        let commits = self.offsets.values_mut().flatten().map(|(_, committed)| &mut committed.time);
        commits.chain(&mut self.meta.idle_since).for_each(|time| *time = retime(*time).time);
        self
    }

    /// Whether it has committed anything. A starting position does not count.
    pub(crate) fn has_offsets(&self) -> bool {
        self.entries().any(|(.., committed)| committed.info.state != CommitState::Begun)
    }

    /// Every committed offset, with its topic's name and its queue.
    pub(crate) fn entries(&self) -> impl Iterator<Item = (&str, u32, &CommittedOffset)> {
        self.offsets.iter().flat_map(|(topic, queues)| {
            queues.iter().map(|(queue, committed)| (topic.as_str(), *queue, committed))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn offset() -> GroupEdit {
        let position =
            StoredPosition { queue: 3, offset: 1 << 40, deletes_applied_to: 7, loss_epoch: 2 };
        let key_ranges = vec![None, Some(position)];
        let info = OffsetInfo {
            kind: OffsetKind::Position,
            state: CommitState::Sentinel(-1),
            missed_delete: Some(position),
        };
        let committed =
            CommittedOffset { topic: TopicId(9), time: 5, metadata: "é".into(), key_ranges, info };
        GroupEdit::Offset { topic: "prices".into(), queue: 3, committed: Some(committed) }
    }

    #[test]
    fn an_edit_comes_back_as_it_was_written() {
        for edit in
            [GroupEdit::Meta(Some(GroupMeta { auto_created: true, idle_since: Some(4) })), offset()]
        {
            let (key, value) = edit.encode("billing");
            assert_eq!(GroupEdit::decode(&key, &value.unwrap()), Ok(("billing", edit)));
        }
    }

    #[test]
    fn the_info_follows_the_first_releases_content_under_an_ignorable_flag() {
        let GroupEdit::Offset { committed: Some(committed), .. } = offset() else { unreachable!() };
        let (key, value) = offset().encode("billing");
        let value = value.unwrap();
        let (reader, features) = &mut envelope::decode_with_flags(RECORD, &value).unwrap();
        let plain: CommittedOffset = reader.get().unwrap();
        assert_eq!(plain, CommittedOffset { info: OffsetInfo::default(), ..committed });
        let info = [1, 2, 1, 1, 3, 0x80, 0x80, 0x80, 0x80, 0x80, 0x20, 7, 2];
        assert_eq!((*features, reader.0), (1, &info[..]));

        let earlier = envelope::encode(RECORD, |out| out.put(&plain));
        let edit = GroupEdit::Offset { topic: "prices".into(), queue: 3, committed: Some(plain) };
        assert_eq!(GroupEdit::decode(&key, &earlier), Ok(("billing", edit)));
    }

    #[test]
    fn a_record_of_a_later_version_is_refused_by_name() {
        let (key, value) = offset().encode("billing");
        let mut value = value.unwrap();
        value.truncate(value.len() - 4);
        value[4] = 3;
        value.extend(crc32fast::hash(&value).to_le_bytes());
        assert_eq!(GroupEdit::decode(&key, &value), Err(DecodeError::UnknownVersion(3)));
    }
}
