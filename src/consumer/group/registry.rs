//! All of a store's groups: what is stored of them, and who uses them now.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::sync::Arc;

use super::GroupKind;
use super::journal::{Journal, Receipt, removals, replacement};
use super::name::{check_name, shell_word};
use super::team::Team;
use crate::config::{StoreConfig, TopicId};
use crate::consumer::scope::Share;
use crate::env::TombstoneHold;
use crate::error::check_limit;
use crate::error::{Error, ErrorKind, Result};
use crate::format::group::{
    CommitState, CommittedOffset, GroupEdit, GroupMeta, OffsetInfo, OffsetKind, StoredGroup,
};
use crate::queue::{Checkpoint, Position};
use crate::store::{Shared, Tenant};
use crate::sync::{Mutex, MutexGuard};
use crate::topic::{Core, Topic};

const MAX_METADATA: u64 = 4096;

#[derive(Default)]
pub(crate) struct Registry(Mutex<State>);

#[derive(Default)]
pub(super) struct State {
    pub journal: Journal,
    pub live: BTreeMap<Arc<str>, Live>,
    /// Each topic's count of changes when its groups were last checked for missed deletes.
    pub checked: BTreeMap<TopicId, u64>,
}

/// What is known of a group only while the store runs.
pub(super) struct Live {
    pub kind: GroupKind,
    pub holds: usize,
    pub teams: BTreeMap<TopicId, Team>,
}

/// The registry, locked. No sync of a commit is waited for while it is held. The compactor takes it
/// too, so neither is anything that waits for the compactor, as the catalog's `get` may.
pub(in crate::consumer) struct Session<'a> {
    pub(super) store: &'a Shared,
    pub(super) state: MutexGuard<'a, State>,
}

/// A position to store for a group.
pub(in crate::consumer) struct Commit<'a> {
    pub topic: &'a str,
    pub position: Position,
    pub share: &'a Share,
    pub metadata: &'a str,
}

pub(super) fn refusal(kind: ErrorKind, group: &str, text: impl Display) -> Error {
    Error::new(kind, format!("group {group:?}: {text}"))
}

pub(super) fn unknown(group: &str) -> Error {
    Error::new(ErrorKind::NotFound, format!("there is no group {group:?}"))
}

pub(super) fn check_metadata(metadata: &str) -> Result<()> {
    check_limit("the length of a commit's metadata", metadata.len() as u64, MAX_METADATA)
}

/// The offset that a record commits for the whole of its queue.
pub(super) fn offset(committed: &CommittedOffset) -> Option<u64> {
    let place =
        Share::Whole.resume(committed).filter(|_| committed.info.state == CommitState::Committed);
    place.map(|place| place.offset)
}

/// Where the reader of a share resumes by a record. After a missed delete that is the place at which
/// it was missed, so that a reader who can be told is.
pub(super) fn position(committed: &CommittedOffset, share: &Share) -> Option<Position> {
    let place = committed.info.missed_delete.or_else(|| share.resume(committed))?;
    Some(Position { topic: committed.topic, place })
}

impl Registry {
    pub(super) fn lock<'a>(&'a self, store: &'a Shared) -> Result<Session<'a>> {
        store.catalog.check_open()?;
        Ok(Session { store, state: self.0.lock() })
    }
}

impl Tenant for Registry {
    fn upkeep(&self, store: &Shared) -> Result<()> {
        let mut session = self.lock(store)?;
        let names = session.names()?;
        let tidied = names.iter().map(|name| session.tidy(name)).fold(Ok(()), Result::and);
        tidied.and(session.mark_lost_groups()).and(session.finish().wait())
    }

    fn lowest_hold(
        &self,
        store: &Shared,
        topic: &Core,
        queue: u32,
    ) -> Result<Option<TombstoneHold>> {
        let mut session = self.lock(store)?;
        session.state.journal.load(store)?;
        Ok(session.lowest_hold(topic, queue))
    }

    fn forget_topic(&self, store: &Shared, topic: &str, id: TopicId) -> Result<()> {
        let mut session = self.lock(store)?;
        for name in session.names()? {
            let Some(group) = session.stored(&name) else { continue };
            // A replica may already have been given the offsets for the next topic of this name.
            let doomed =
                |it: &str| it == topic && group.offsets[it].values().all(|it| it.topic == id);
            session.write(&name, removals(group, doomed))?;
        }
        Ok(())
    }

    fn sync(&self, store: &Shared) -> Result<()> {
        self.lock(store)?.finish().wait()
    }
}

impl Live {
    pub(super) fn new(kind: GroupKind) -> Self {
        Self { kind, holds: 0, teams: BTreeMap::new() }
    }

    pub(super) fn members(&self) -> usize {
        self.teams.values().map(|team| team.members.len()).sum()
    }

    pub(super) fn is_in_use(&self) -> bool {
        self.holds + self.members() != 0
    }
}

impl Session<'_> {
    pub(super) fn config(&self) -> StoreConfig {
        self.store.control.config()
    }

    /// Groups keep their times as append times.
    pub(super) fn now(&self) -> u64 {
        self.store.dir.env.stamp()
    }

    /// A handle on a topic that does not keep the store open.
    pub(super) fn topic(&self, name: &str) -> Result<Topic> {
        Ok(Topic::new(self.store.catalog.find(name)?, Arc::new(())))
    }

    /// Unlocks the registry.
    pub(in crate::consumer) fn finish(self) -> Receipt {
        self.state.journal.receipt()
    }

    /// The names of all groups, and of some that are held without being stored.
    pub(super) fn names(&mut self) -> Result<BTreeSet<Arc<str>>> {
        self.state.journal.load(self.store)?;
        Ok(self.state.journal.groups.keys().chain(self.state.live.keys()).cloned().collect())
    }

    /// Makes what is known of a group current. What cannot be written now is left to upkeep.
    pub(in crate::consumer) fn refresh(&mut self, name: &str) -> Result<()> {
        self.state.journal.load(self.store)?;
        if let Err(error) = self.tidy(name) {
            tracing::warn!(group = name, %error, "a group's upkeep is postponed");
        }
        Ok(())
    }

    pub(super) fn stored(&self, name: &str) -> Option<&StoredGroup> {
        self.state.journal.groups.get(name)
    }

    pub(super) fn kind(&self, name: &str) -> Option<GroupKind> {
        let live = self.state.live.get(name).map(|live| live.kind);
        let stored = self.stored(name).map(|_| GroupKind::Stored);
        stored.or(live.filter(|kind| *kind == GroupKind::Checkpoint))
    }

    pub(super) fn is_in_use(&self, name: &str) -> bool {
        self.state.live.get(name).is_some_and(Live::is_in_use)
    }

    pub(super) fn write(&mut self, name: &str, edits: Vec<GroupEdit>) -> Result<()> {
        self.state.journal.write(self.store, name, edits)
    }

    /// Refuses a name that belongs to a group of the other kind.
    pub(super) fn check_kind(&self, name: &str, wanted: GroupKind) -> Result<()> {
        let live = self.state.live.get(name).map(|live| live.kind);
        let text = match self.kind(name).or(live) {
            Some(GroupKind::Stored) if wanted != GroupKind::Stored => {
                "it has stored offsets, so checkpoint consumers need another name"
            }
            Some(GroupKind::Checkpoint) if wanted == GroupKind::Stored => {
                "it is a group of checkpoint consumers, which stores nothing"
            }
            _ => return Ok(()),
        };
        Err(refusal(ErrorKind::InvalidInput, name, text))
    }

    /// Refuses to create a group automatically if `setting` is off, or the cap is reached.
    fn check_auto_creation(&self, name: &str, setting: &str, on: bool) -> Result<()> {
        check_name(name, self.config().group_names)?;
        let most = self.config().group_auto_create_max;
        let counts = |(name, group): &(&Arc<str>, &StoredGroup)| {
            group.meta.auto_created && (self.is_in_use(name) || group.has_offsets())
        };
        let why = if !on {
            format!("{setting} is off")
        } else if self.state.journal.groups.iter().filter(counts).count() >= most as usize {
            format!("the limit of {most} automatic groups (group.auto.create.max) is reached")
        } else {
            return Ok(());
        };
        let how =
            format!("create it first, as \"lastword group create {}\" does", shell_word(name));
        Err(Error::new(ErrorKind::NotFound, format!("{}, and {why}; {how}", unknown(name))))
    }

    /// Whether a stored group is there. If not, expired ones first make room under the cap.
    fn find_or_make_room(&mut self, name: &str) -> Result<Option<GroupMeta>> {
        self.check_kind(name, GroupKind::Stored)?;
        let full = self.state.journal.groups.len() >= self.config().group_auto_create_max as usize;
        if full && self.stored(name).is_none() {
            self.names()?.iter().try_for_each(|name| self.refresh(name))?;
        }
        Ok(self.stored(name).map(|group| group.meta))
    }

    /// Makes sure that a stored group is there for one who joins it.
    pub(super) fn admit(&mut self, name: &str) -> Result<()> {
        self.store.dir.env.check_writable()?;
        if self.find_or_make_room(name)?.is_some() {
            return Ok(());
        }
        self.check_auto_creation(name, "group.auto.create", self.config().group_auto_create)?;
        self.write(
            name,
            vec![GroupEdit::Meta(Some(GroupMeta { auto_created: true, idle_since: None }))],
        )
    }

    /// Keeps the offsets under a name from expiring, whether or not there are any yet.
    pub(super) fn hold(&mut self, name: &str) -> Result<()> {
        self.check_kind(name, GroupKind::Stored)?;
        self.state.live.entry(name.into()).or_insert(Live::new(GroupKind::Stored)).holds += 1;
        _ = self.tidy(name);
        Ok(())
    }

    pub(super) fn release(&mut self, name: &str) {
        if let Some(live) = self.state.live.get_mut(name) {
            live.holds = live.holds.saturating_sub(1);
        }
        _ = self.refresh(name);
    }

    /// The team that reads a topic for a group, which is made if there is none.
    pub(in crate::consumer) fn enlist(
        &mut self,
        name: &str,
        kind: GroupKind,
        topic: &Topic,
    ) -> Result<&mut Team> {
        self.check_kind(name, kind)?;
        if kind == GroupKind::Stored {
            self.admit(name)?;
        } else if self.kind(name).is_none() {
            check_name(name, self.config().group_names)?;
        }
        let live = self.state.live.entry(name.into()).or_insert(Live::new(kind));
        Ok(live.teams.entry(topic.id()).or_insert_with(|| Team::new(kind, topic.name())))
    }

    pub(in crate::consumer) fn team(&mut self, name: &str, topic: TopicId) -> Option<&mut Team> {
        self.state.live.get_mut(name)?.teams.get_mut(&topic)
    }

    /// Refuses a commit from outside for a topic whose queues the group's members own.
    pub(in crate::consumer) fn check_no_members(&self, name: &str, topic: TopicId) -> Result<()> {
        let team = self.state.live.get(name).and_then(|live| live.teams.get(&topic));
        team.filter(|team| team.kind == GroupKind::Stored).map_or(Ok(()), |team| {
            let text = format_args!("only its members can commit for topic {:?}", team.topic);
            Err(refusal(ErrorKind::InUse, name, text))
        })
    }

    /// A group's record for a queue, unless that was for a deleted topic of the name.
    pub(in crate::consumer) fn committed(
        &self,
        name: &str,
        (topic, id): (&str, TopicId),
        queue: u32,
    ) -> Option<&CommittedOffset> {
        let committed = self.stored(name)?.offsets.get(topic)?.get(&queue);
        committed.filter(|committed| committed.topic == id)
    }

    /// Where the reader of a share of a queue resumes, by the group's stored offsets.
    pub(in crate::consumer) fn resume(
        &self,
        name: &str,
        topic: &Topic,
        queue: u32,
        share: &Share,
    ) -> Option<Position> {
        let committed = self.committed(name, (topic.name(), topic.id()), queue);
        position(committed.filter(|it| it.info.state == CommitState::Committed)?, share)
    }

    /// A group's stored positions in those queues of a topic that were committed whole.
    pub(in crate::consumer) fn checkpoint(&self, name: &str, topic: &Topic) -> Checkpoint {
        let queues = self.stored(name).and_then(|group| group.offsets.get(topic.name()));
        let numbers = queues.into_iter().flat_map(BTreeMap::keys);
        Checkpoint::of(
            topic.id(),
            numbers.filter_map(|n| self.resume(name, topic, *n, &Share::Whole)),
        )
    }

    /// Stores positions in one batch, and creates the group if its switch allows.
    pub(in crate::consumer) fn commit(&mut self, name: &str, commits: &[Commit<'_>]) -> Result<()> {
        let (notes, time) =
            (OffsetInfo { kind: OffsetKind::Position, ..OffsetInfo::default() }, self.now());
        let mut edits = Vec::new();
        // Of two commits for one queue the later counts, whether or not it changes anything.
        let last = commits.iter().map(|commit| ((commit.topic, commit.position.queue()), commit));
        for ((topic, queue), commit) in BTreeMap::from_iter(last) {
            let Commit { position, share, metadata, .. } = *commit;
            check_metadata(metadata)?;
            let old = self.committed(name, (topic, position.topic), queue);
            let lanes = share.commit(position.place, old);
            let same = |old: &CommittedOffset| {
                old.key_ranges == lanes && old.metadata == metadata && old.info == notes
            };
            if !old.is_some_and(same) {
                let metadata = metadata.into();
                let new = CommittedOffset {
                    topic: position.topic,
                    time,
                    metadata,
                    key_ranges: lanes,
                    info: notes,
                };
                edits.push(replacement(topic, queue, new));
            }
        }
        self.write_commit(name, edits)
    }

    /// Writes edits as a use of the group, which is created if its switch allows.
    pub(super) fn write_commit(&mut self, name: &str, edits: Vec<GroupEdit>) -> Result<()> {
        self.store.dir.env.check_writable()?;
        let before = self.find_or_make_room(name)?;
        if before.is_none() {
            let on = self.config().group_auto_create_on_commit;
            self.check_auto_creation(name, "group.auto.create.on.commit", on)?;
        }
        let head = GroupMeta {
            auto_created: before.is_none_or(|head| head.auto_created),
            idle_since: (!self.is_in_use(name)).then(|| self.now()),
        };
        let head = (before != Some(head)).then_some(GroupEdit::Meta(Some(head)));
        self.write(name, head.into_iter().chain(edits).collect())
    }
}
