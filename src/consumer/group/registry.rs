//! All of a store's groups: what is stored of them, who uses them now, and when they expire.
//!
//! Whatever is due for a group is done whenever the group is looked at, and by upkeep. So nothing
//! depends on how often upkeep runs.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;

use super::GroupKind;
use super::journal::{Journal, Receipt, removals};
use super::team::Team;
use crate::config::{StoreConfig, TopicId, millis};
use crate::consumer::scope::Share;
use crate::env::TombstoneHold;
use crate::error::{Error, ErrorKind, Result};
use crate::format::group::{Committed, Edit, Head, StoredGroup};
use crate::message::at_most;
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
    pub live: BTreeMap<String, Live>,
}

/// What is known of a group only while the store runs.
pub(super) struct Live {
    pub kind: GroupKind,
    pub holds: usize,
    pub teams: BTreeMap<TopicId, Team>,
}

/// The registry, locked. No sync of a commit is waited for while it is held.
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
        tidied.and(session.finish().wait())
    }

    fn lowest_hold(&self, store: &Shared, _: &Core, _: u32) -> Result<Option<TombstoneHold>> {
        self.lock(store)?.state.journal.load(store).map(|()| None)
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
    fn config(&self) -> StoreConfig {
        self.store.control.config()
    }

    fn now(&self) -> u64 {
        self.store.dir.env.now()
    }

    /// Unlocks the registry.
    pub(in crate::consumer) fn finish(self) -> Receipt {
        self.state.journal.receipt()
    }

    /// The names of all groups, and of some that are held without being stored.
    pub(super) fn names(&mut self) -> Result<BTreeSet<String>> {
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

    pub(super) fn write(&mut self, name: &str, edits: Vec<Edit>) -> Result<()> {
        self.state.journal.write(self.store, name, edits)
    }

    /// Lets time pass for a group's members, records whether it is in use, and expires its offsets.
    fn tidy(&mut self, name: &str) -> Result<()> {
        let (elapsed, grace) = (self.store.dir.env.clock.elapsed(), self.config().group_grace);
        if let Some(live) = self.state.live.get_mut(name) {
            live.teams.retain(|_, team| {
                team.advance(elapsed, grace);
                !team.is_over(elapsed, grace)
            });
            if live.holds == 0 && live.teams.is_empty() {
                self.state.live.remove(name);
            }
        }
        let edits = self.stored(name).map(|group| self.due(name, group)).unwrap_or_default();
        if self.store.dir.env.read_only {
            edits.into_iter().for_each(|edit| self.state.journal.apply(name, edit));
            return Ok(());
        }
        self.write(name, edits)
    }

    fn due(&self, name: &str, group: &StoredGroup) -> Vec<Edit> {
        let (head, now) = (group.head, self.now());
        let old =
            |time: u64| now.saturating_sub(time) >= millis(self.config().group_offsets_retention);
        // A store that only reads cannot see who uses the group in the process that writes.
        let idle_since = match (self.store.dir.env.read_only, self.is_in_use(name)) {
            (true, _) => head.idle_since,
            (false, true) => None,
            (false, false) => head.idle_since.or(Some(now)),
        };
        if idle_since != head.idle_since {
            return vec![Edit::Head(Some(Head { idle_since, ..head }))];
        }
        if idle_since.is_some_and(old) {
            let mut edits = removals(group, |_| true);
            edits.extend(head.auto_created.then_some(Edit::Head(None)));
            return edits;
        }
        // A replica may be given a topic's offsets before the topic, so they are not removed at once.
        removals(group, |topic| {
            self.store.catalog.get(topic).is_err_and(|error| error.kind() == ErrorKind::NotFound)
                && group.offsets[topic].values().all(|committed| old(committed.time))
        })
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
        let most = self.config().group_auto_create_max;
        let groups = self.state.journal.groups.values();
        let why = if !on {
            format!("{setting} is off")
        } else if groups.filter(|group| group.head.auto_created).count() >= most as usize {
            format!("the limit of {most} automatic groups (group.auto.create.max) is reached")
        } else {
            return Ok(());
        };
        let how = format!("create it first, as \"lastword group create {name}\" does");
        Err(Error::new(ErrorKind::NotFound, format!("{}, and {why}; {how}", unknown(name))))
    }

    /// Whether a stored group is there. If not, expired ones first make room under the cap.
    fn find_or_make_room(&mut self, name: &str) -> Result<Option<Head>> {
        self.check_kind(name, GroupKind::Stored)?;
        let full = self.state.journal.groups.len() >= self.config().group_auto_create_max as usize;
        if full && self.stored(name).is_none() {
            self.names()?.iter().try_for_each(|name| self.refresh(name))?;
        }
        Ok(self.stored(name).map(|group| group.head))
    }

    /// Makes sure that a stored group is there for one who joins it.
    pub(super) fn admit(&mut self, name: &str) -> Result<()> {
        self.store.dir.env.check_writable()?;
        if self.find_or_make_room(name)?.is_some() {
            return Ok(());
        }
        self.check_auto_creation(name, "group.auto.create", self.config().group_auto_create)?;
        self.write(name, vec![Edit::Head(Some(Head { auto_created: true, idle_since: None }))])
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

    /// What a group has committed for a queue, unless that was for a deleted topic of the name.
    pub(in crate::consumer) fn committed(
        &self,
        name: &str,
        (topic, id): (&str, TopicId),
        queue: u32,
    ) -> Option<&Committed> {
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
        let place = share.resume(self.committed(name, (topic.name(), topic.id()), queue)?)?;
        Some(Position { topic: topic.id(), place })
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
        self.store.dir.env.check_writable()?;
        let (before, time) = (self.find_or_make_room(name)?, self.now());
        if before.is_none() {
            let on = self.config().group_auto_create_on_commit;
            self.check_auto_creation(name, "group.auto.create.on.commit", on)?;
        }
        let head = Head {
            auto_created: before.is_none_or(|head| head.auto_created),
            idle_since: (!self.is_in_use(name)).then_some(time),
        };
        let mut edits = Vec::from_iter((before != Some(head)).then_some(Edit::Head(Some(head))));
        // Of two commits for one queue the later counts, whether or not it changes anything.
        let last = commits.iter().map(|commit| ((commit.topic, commit.position.queue()), commit));
        for ((topic, queue), commit) in BTreeMap::from_iter(last) {
            let Commit { position, share, metadata, .. } = *commit;
            at_most("the length of a commit's metadata", metadata.len() as u64, MAX_METADATA)?;
            let old = self.committed(name, (topic, position.topic), queue);
            let lanes = share.commit(position.place, old);
            if old.is_none_or(|old| old.lanes != lanes || old.metadata != metadata) {
                let new =
                    Committed { topic: position.topic, time, metadata: metadata.into(), lanes };
                edits.push(Edit::Offset { topic: topic.into(), queue, committed: Some(new) });
            }
        }
        self.write(name, edits)
    }
}
