//! Groups and their offsets, as the messages of a compacted topic and as an export.
//!
//! ```text
//! key    0 | group                    value  framed: auto-created | idle since?
//! key    1 | group | topic | queue    value  framed: topic id 16 | time | metadata | lanes | [notes]
//!
//! notes  is a position 1 | stage v | [sentinel v] | missed place?
//! ```
//!
//! The notes are an ignorable feature, and an export has them after its last offset. Without them
//! a record counts as a committed bare offset, which errs toward keeping tombstones. A release that
//! ignores them takes a beginning for a commit, and so repeats messages but skips none.

use std::collections::BTreeMap;

use super::Fault;
use super::checkpoint::Place;
use super::envelope::{self, Magic};
use super::retime::{Retimed, SenderClock};
use super::wire::{Put, Reader, require};
use crate::config::TopicId;

const RECORD: Magic = Magic(*b"LWgr");
const EXPORT: Magic = Magic(*b"LWgx");
const HEAD_KEY: u64 = 0;
const OFFSET_KEY: u64 = 1;
const HAS_NOTES: u32 = 1;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Head {
    pub auto_created: bool,
    /// When it was last used. `None` while it is in use, and so after a crash.
    pub idle_since: Option<u64>,
}

/// What a group has committed for one queue.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Committed {
    pub topic: TopicId,
    pub time: u64,
    pub metadata: String,
    /// One place for the whole queue. Where tasks share a merged queue, there is instead one for
    /// each of the topic's original queues whose keys it has.
    pub lanes: Vec<Option<Place>>,
    pub notes: Notes,
}

/// What a record's places stand for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Notes {
    pub form: Form,
    pub stage: Stage,
    /// The place at which the group missed a delete. Later bare commits carry it along.
    pub missed: Option<Place>,
}

/// How a group's readers keep their place.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Form {
    /// As a bare offset. They cannot be told to rebuild, so tombstones wait for them.
    #[default]
    Bare,
    /// As a position, which fails them if they have missed a delete.
    Position,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Stage {
    /// The place was committed.
    #[default]
    Committed,
    /// Nothing was committed. The place is where the group began to read.
    Begun,
    /// This negative number was committed. The place is where the group was before.
    Sentinel(i64),
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct StoredGroup {
    pub head: Head,
    /// By the topic's name, then by queue.
    pub offsets: BTreeMap<String, BTreeMap<u32, Committed>>,
}

/// One change to a group, which is one message. `None` removes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Edit {
    Head(Option<Head>),
    Offset { topic: String, queue: u32, committed: Option<Committed> },
}

impl Edit {
    /// The key and the value of its message.
    pub(crate) fn encode(&self, group: &str) -> (Vec<u8>, Option<Vec<u8>>) {
        let mut key = Vec::new();
        key.put_varint(if matches!(self, Self::Head(_)) { HEAD_KEY } else { OFFSET_KEY });
        key.put_bytes(group.as_bytes());
        let value = match self {
            Self::Head(head) => head.map(|head| envelope::seal(RECORD, |out| head.encode(out))),
            Self::Offset { topic, queue, committed } => {
                key.put_bytes(topic.as_bytes());
                key.put_varint((*queue).into());
                committed.as_ref().map(|committed| {
                    envelope::seal_with(RECORD, HAS_NOTES, |out| {
                        committed.encode(out);
                        committed.notes.encode(out);
                    })
                })
            }
        };
        (key, value)
    }

    /// The group that a message is about, and what it says.
    pub(crate) fn decode<'a>(key: &'a [u8], value: &[u8]) -> Result<(&'a str, Self), Fault> {
        let (mut key, (value, features)) = (Reader(key), &mut envelope::open_with(RECORD, value)?);
        let (kind, group) = (key.varint()?, key.text()?);
        let edit = match kind {
            HEAD_KEY => Self::Head(Some(Head::decode(value)?)),
            OFFSET_KEY => {
                let (topic, queue) = (key.text()?.into(), key.number()?);
                let mut committed = Committed::decode(value, queue)?;
                if *features & HAS_NOTES != 0 {
                    committed.notes = Notes::decode(value, queue)?;
                }
                Self::Offset { topic, queue, committed: Some(committed) }
            }
            _ => return Err(Fault::Malformed("the kind of its key is unknown")),
        };
        Ok((group, edit))
    }
}

impl Head {
    fn encode(&self, out: &mut Vec<u8>) {
        out.put_varint(self.auto_created.into());
        out.put_option(self.idle_since, Put::put_varint);
    }

    fn decode(reader: &mut Reader<'_>) -> Result<Self, Fault> {
        Ok(Self { auto_created: reader.flag()?, idle_since: reader.option(Reader::offset)? })
    }
}

impl Notes {
    fn encode(&self, out: &mut Vec<u8>) {
        out.put_varint((self.form == Form::Position).into());
        match self.stage {
            Stage::Committed => out.put_varint(0),
            Stage::Begun => out.put_varint(1),
            Stage::Sentinel(number) => {
                out.put_varint(2);
                out.put_signed(number);
            }
        }
        out.put_option(self.missed.as_ref(), |out, place| place.encode(out));
    }

    fn decode(reader: &mut Reader<'_>, queue: u32) -> Result<Self, Fault> {
        let form = if reader.flag()? { Form::Position } else { Form::Bare };
        let stage = match reader.varint()? {
            0 => Stage::Committed,
            1 => Stage::Begun,
            2 => Stage::Sentinel(reader.signed()?),
            _ => return Err(Fault::Malformed("an offset's stage is unknown")),
        };
        let missed = reader.option(Place::decode)?;
        require(missed.is_none_or(|place| place.queue == queue), "an offset is another queue's")?;
        Ok(Self { form, stage, missed })
    }
}

impl Committed {
    /// A record of one place for the whole queue, with no metadata.
    pub(crate) fn new(topic: TopicId, time: u64, place: Place, notes: Notes) -> Self {
        Self { topic, time, metadata: String::new(), lanes: vec![Some(place)], notes }
    }

    fn encode(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(&self.topic.0.to_le_bytes());
        out.put_varint(self.time);
        out.put_bytes(self.metadata.as_bytes());
        out.put_list(&self.lanes, |out, lane| {
            out.put_option(lane.as_ref(), |out, place| place.encode(out));
        });
    }

    fn decode(reader: &mut Reader<'_>, queue: u32) -> Result<Self, Fault> {
        let committed = Self {
            topic: TopicId(u128::from_le_bytes(reader.array()?)),
            time: reader.offset()?,
            metadata: reader.text()?.into(),
            lanes: reader.list(|reader| reader.option(Place::decode))?,
            notes: Notes::default(),
        };
        let places = || committed.lanes.iter().flatten();
        require(places().count() != 0, "an offset is missing")?;
        require(places().all(|place| place.queue == queue), "an offset is another queue's")?;
        Ok(committed)
    }
}

impl StoredGroup {
    pub(crate) fn export(&self, name: &str, clock: Option<SenderClock>) -> Vec<u8> {
        envelope::seal_with(EXPORT, HAS_NOTES, |out| {
            out.put_bytes(name.as_bytes());
            self.head.encode(out);
            out.put_list(&self.offsets, |out, (topic, queues)| {
                out.put_bytes(topic.as_bytes());
                out.put_list(queues, |out, (queue, committed)| {
                    out.put_varint((*queue).into());
                    committed.encode(out);
                });
            });
            self.entries().for_each(|(.., committed)| committed.notes.encode(out));
            SenderClock::encode_last(clock, out);
        })
    }

    /// The group that was exported, with its name and its sender's clock.
    pub(crate) fn import(bytes: &[u8]) -> Result<(&str, Self, Option<SenderClock>), Fault> {
        let (reader, features) = &mut envelope::open_with(EXPORT, bytes)?;
        let queue = |reader: &mut Reader<'_>| {
            let queue = reader.number()?;
            Ok((queue, Committed::decode(reader, queue)?))
        };
        let (name, head) = (reader.text()?, Head::decode(reader)?);
        let offsets = reader.list(|reader| Ok((reader.text()?.into(), reader.list(queue)?)))?;
        let mut group = Self { head, offsets };
        if *features & HAS_NOTES != 0 {
            for (queue, committed) in group.offsets.values_mut().flatten() {
                committed.notes = Notes::decode(reader, *queue)?;
            }
        }
        Ok((name, group, SenderClock::decode_last(reader)?))
    }

    /// The same group with the times of another store's timeline.
    pub(crate) fn retimed(mut self, retime: impl Fn(u64) -> Retimed) -> Self {
        let commits = self.offsets.values_mut().flatten().map(|(_, committed)| &mut committed.time);
        commits.chain(&mut self.head.idle_since).for_each(|time| *time = retime(*time).time);
        self
    }

    /// Whether it has committed anything. Where it only began to read does not count.
    pub(crate) fn has_offsets(&self) -> bool {
        self.entries().any(|(.., committed)| committed.notes.stage != Stage::Begun)
    }

    /// Every committed offset, with its topic's name and its queue.
    pub(crate) fn entries(&self) -> impl Iterator<Item = (&str, u32, &Committed)> {
        self.offsets.iter().flat_map(|(topic, queues)| {
            queues.iter().map(|(queue, committed)| (topic.as_str(), *queue, committed))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn offset() -> Edit {
        let place = Place { queue: 3, offset: 1 << 40, clean: 7, epoch: 2 };
        let lanes = vec![None, Some(place)];
        let notes = Notes { form: Form::Position, stage: Stage::Sentinel(-1), missed: Some(place) };
        let committed =
            Committed { topic: TopicId(9), time: 5, metadata: "é".into(), lanes, notes };
        Edit::Offset { topic: "prices".into(), queue: 3, committed: Some(committed) }
    }

    #[test]
    fn an_edit_comes_back_as_it_was_written() {
        for edit in [Edit::Head(Some(Head { auto_created: true, idle_since: Some(4) })), offset()] {
            let (key, value) = edit.encode("billing");
            assert_eq!(Edit::decode(&key, &value.unwrap()), Ok(("billing", edit)));
        }
    }

    #[test]
    fn the_notes_follow_the_first_releases_content_under_an_ignorable_flag() {
        let Edit::Offset { committed: Some(committed), .. } = offset() else { unreachable!() };
        let (key, value) = offset().encode("billing");
        let value = value.unwrap();
        let (reader, features) = &mut envelope::open_with(RECORD, &value).unwrap();
        let plain = Committed::decode(reader, 3).unwrap();
        assert_eq!(plain, Committed { notes: Notes::default(), ..committed });
        let notes = [1, 2, 1, 1, 3, 0x80, 0x80, 0x80, 0x80, 0x80, 0x20, 7, 2];
        assert_eq!((*features, reader.0), (1, &notes[..]));

        let earlier = envelope::seal(RECORD, |out| plain.encode(out));
        let edit = Edit::Offset { topic: "prices".into(), queue: 3, committed: Some(plain) };
        assert_eq!(Edit::decode(&key, &earlier), Ok(("billing", edit)));
    }

    #[test]
    fn a_record_of_a_later_version_is_refused_by_name() {
        let (key, value) = offset().encode("billing");
        let mut value = value.unwrap();
        value.truncate(value.len() - 4);
        value[4] = 2;
        value.extend(crc32fast::hash(&value).to_le_bytes());
        assert_eq!(Edit::decode(&key, &value), Err(Fault::Version(2)));
    }
}
