//! The handle on a group.

use std::fmt;
use std::sync::Arc;

use super::journal::removals;
use super::name::check_name;
use super::registry::{Commit, Registry, Session, refusal, unknown};
use super::{GroupInfo, GroupKind};
use crate::error::{Error, ErrorKind, Result};
use crate::format::group::{CommittedOffset, GroupEdit, GroupMeta, StoredGroup};
use crate::store::Store;

/// A name under which consumers keep their offsets, and divide a topic's queues among them.
///
/// The handle is only the name: the group need not exist yet. It clones cheaply, crosses threads,
/// and keeps its store open. To read as a member, see [`ConsumerOptions::join`].
///
/// ```
/// # use lastword::{GroupOffset, Store, TopicConfig};
/// # let dir = tempfile::tempdir()?;
/// # let store = Store::open(dir.path())?;
/// store.create_topic("orders", TopicConfig::default())?.put("a", "1")?;
/// let billing = store.group("billing")?;
/// billing.create()?;
///
/// billing.commit(&[GroupOffset::new("orders", 0, 1)])?;
/// assert_eq!(billing.describe()?.queues[0].lag, Some(0));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// [`ConsumerOptions::join`]: crate::ConsumerOptions::join
#[derive(Clone)]
pub struct Group {
    name: Arc<str>,
    registry: Arc<Registry>,
    pub(in crate::consumer) store: Store,
}

/// While this lives, its group's offsets do not expire, and the group is neither deleted nor reset.
#[derive(Debug)]
#[must_use = "the group is held only until this is dropped"]
pub struct GroupHold(pub(in crate::consumer) Group);

impl Store {
    /// The handle on the group of this name, whether or not there is one. If there is none, the
    /// name must be one that `group.names` allows.
    pub fn group(&self, name: &str) -> Result<Group> {
        let registry = self.shared().tenant()?;
        let group = Group { name: name.into(), registry, store: self.clone() };
        match check_name(name, self.config().group_names) {
            Err(error) if group.session()?.kind(name).is_none() => Err(error),
            _ => Ok(group),
        }
    }

    /// All groups, in order of name. Each says which topics it reads.
    pub fn groups(&self) -> Result<Vec<GroupInfo>> {
        let registry = self.shared().tenant::<Registry>()?;
        let mut session = registry.lock(self.shared())?;
        let names = session.names()?;
        names.iter().try_for_each(|name| session.refresh(name))?;
        Ok(names.iter().filter_map(|name| session.info(name)).collect())
    }
}

impl Group {
    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Locks the registry, for work that needs nothing stored.
    pub(in crate::consumer) fn lock(&self) -> Result<Session<'_>> {
        self.registry.lock(self.store.shared())
    }

    /// Locks the registry, with all that is due for this group done.
    pub(in crate::consumer) fn session(&self) -> Result<Session<'_>> {
        let mut session = self.lock()?;
        session.refresh(&self.name).map(|()| session)
    }

    /// [`session`](Self::session), for a group that must have stored offsets.
    pub(super) fn stored_session(&self) -> Result<Session<'_>> {
        let session = self.session()?;
        session.check_kind(&self.name, GroupKind::Stored)?;
        session.stored(&self.name).ok_or_else(|| unknown(&self.name))?;
        Ok(session)
    }

    pub(in crate::consumer) fn error(&self, kind: ErrorKind, text: impl fmt::Display) -> Error {
        refusal(kind, &self.name, text)
    }

    pub(super) fn check_unused(&self, session: &Session<'_>) -> Result<()> {
        let Some(live) = session.state.live.get(self.name()).filter(|live| live.is_in_use()) else {
            return Ok(());
        };
        let text = format_args!(
            "it is in use, by {} members and {} other consumers; close or evict them first",
            live.members(),
            live.holds
        );
        Err(self.error(ErrorKind::InUse, text))
    }

    /// Creates it, durably. Unlike one that was created automatically, it stays when it has neither
    /// offsets nor members.
    pub fn create(&self) -> Result<()> {
        let mut session = self.session()?;
        if session.kind(&self.name).is_some() {
            let text = format!("there already is a group {:?}", self.name);
            return Err(Error::new(ErrorKind::AlreadyExists, text));
        }
        check_name(&self.name, session.config().group_names)?;
        let idle_since = (!session.is_in_use(&self.name)).then(|| session.now());
        session.write(
            &self.name,
            vec![GroupEdit::Meta(Some(GroupMeta { auto_created: false, idle_since }))],
        )?;
        session.finish().wait()
    }

    /// Deletes it and its offsets. While it is in use, that fails with [`ErrorKind::InUse`].
    pub fn delete(&self) -> Result<()> {
        let mut session = self.session()?;
        session.kind(&self.name).ok_or_else(|| unknown(&self.name))?;
        self.check_unused(&session)?;
        session.state.live.remove(self.name());
        if let Some(mut edits) = session.stored(&self.name).map(|group| removals(group, |_| true)) {
            edits.push(GroupEdit::Meta(None));
            session.write(&self.name, edits)?;
        }
        session.finish().wait()
    }

    /// Marks it as in use, for a host that keeps track of its members itself. This counts as
    /// joining, so an unknown group is created only under `group.auto.create`. One that was created
    /// so goes with its last hold, unless it has committed.
    ///
    /// ```
    /// # use lastword::{ErrorKind, Store};
    /// # let dir = tempfile::tempdir()?;
    /// # let store = Store::open(dir.path())?;
    /// let billing = store.group("billing")?;
    /// billing.create()?;
    /// let hold = billing.hold()?;
    /// assert_eq!(billing.delete().unwrap_err().kind(), ErrorKind::InUse);
    /// drop(hold);
    /// billing.delete()?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn hold(&self) -> Result<GroupHold> {
        self.take_hold(|session| session.admit(&self.name))
    }

    pub(in crate::consumer) fn take_hold(
        &self,
        admit: impl FnOnce(&mut Session<'_>) -> Result<()>,
    ) -> Result<GroupHold> {
        let mut session = self.session()?;
        admit(&mut session)?;
        session.hold(&self.name)?;
        let (receipt, hold) = (session.finish(), GroupHold(self.clone()));
        receipt.wait().map(|()| hold)
    }

    pub(in crate::consumer) fn commit_from_outside(&self, commits: &[Commit<'_>]) -> Result<()> {
        let mut session = self.session()?;
        commits
            .iter()
            .try_for_each(|it| session.check_no_members(&self.name, it.position.topic))?;
        session.commit(&self.name, commits)?;
        session.finish().wait()
    }

    /// Removes a member, present or vanished. Its queues move at once, and its consumer fails with
    /// [`ErrorKind::Fenced`].
    pub fn evict(&self, member: &str) -> Result<()> {
        let mut session = self.session()?;
        session.kind(&self.name).ok_or_else(|| unknown(&self.name))?;
        let now = self.store.shared().dir.env.clock.elapsed();
        let live = session.state.live.get_mut(self.name());
        let teams = live.into_iter().flat_map(|live| live.teams.values_mut());
        if teams.filter_map(|team| team.remove(member, now).then_some(())).count() == 0 {
            return Err(
                self.error(ErrorKind::NotFound, format_args!("it has no member {member:?}"))
            );
        }
        session.refresh(&self.name)
    }

    /// The group and its offsets as versioned, checksummed bytes, for [`apply`](Self::apply) on a
    /// replica whose topics have the same ids.
    pub fn export(&self) -> Result<Vec<u8>> {
        let session = self.stored_session()?;
        let now = session.store.dir.env.now();
        let sent = session.stored(&self.name).map(|it| it.clone().retimed(|time| now.export(time)));
        let bytes = sent.map(|group| group.export(&self.name, Some(now.sender_clock())));
        session.finish().wait().map(|()| bytes.unwrap_or_default())
    }

    /// Makes the group what it was where it was [exported](Self::export), durably, and creates it
    /// if need be. It must have no members here.
    ///
    /// Offsets expire here too, so apply an export at least once in `group.offsets.retention.ms`.
    ///
    /// ```
    /// # use lastword::Store;
    /// # let dir = tempfile::tempdir()?;
    /// let here = Store::open(dir.path().join("east"))?.group("billing")?;
    /// let there = Store::open(dir.path().join("west"))?.group("billing")?;
    /// here.create()?;
    /// there.apply(&here.export()?)?;
    /// assert_eq!(there.offsets()?, here.offsets()?);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn apply(&self, export: &[u8]) -> Result<()> {
        let (name, sent, sender) = StoredGroup::import(export).map_err(|fault| {
            let unusable = fault.to_input_error("export");
            self.error(unusable.kind(), unusable)
        })?;
        if name != self.name() {
            let text = format_args!("the export is of group {name:?}");
            return Err(self.error(ErrorKind::InvalidInput, text));
        }
        let mut session = self.session()?;
        session.check_kind(name, GroupKind::Stored)?;
        if session.state.live.get(name).is_some_and(|live| live.members() != 0) {
            return Err(self.error(ErrorKind::InUse, "it has members; close or evict them first"));
        }
        let now = session.store.dir.env.now();
        let new = sent.retimed(|time| now.import(time, sender, 0));
        let edits = differences(session.stored(name), &new);
        session.write(name, edits)?;
        session.refresh(name)?;
        session.finish().wait()
    }
}

/// The edits that turn one state of a group into another.
fn differences(old: Option<&StoredGroup>, new: &StoredGroup) -> Vec<GroupEdit> {
    fn find<'a>(group: &'a StoredGroup, topic: &str, queue: u32) -> Option<&'a CommittedOffset> {
        group.offsets.get(topic)?.get(&queue)
    }
    let entries = old.into_iter().flat_map(StoredGroup::entries);
    let gone = entries.filter(|(topic, queue, _)| find(new, topic, *queue).is_none());
    let changed = new.entries().filter(|(topic, queue, committed)| {
        old.and_then(|old| find(old, topic, *queue)) != Some(committed)
    });
    let edit = |(topic, queue, _): (&str, u32, _)| GroupEdit::Offset {
        topic: topic.into(),
        queue,
        committed: find(new, topic, queue).cloned(),
    };
    gone.chain(changed).map(edit).chain([GroupEdit::Meta(Some(new.meta))]).collect()
}

impl Drop for GroupHold {
    fn drop(&mut self) {
        if let Ok(mut session) = self.0.lock() {
            session.release(&self.0.name);
        }
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group").field("name", &self.name).finish_non_exhaustive()
    }
}
