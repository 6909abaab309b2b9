//! Between a store's own groups and the cluster's. Each way restarts the offsets' ages,
//! since the two have no clock in common.

use lastword::{Checkpoint, GroupKind, GroupOrigin, GroupPlace, GroupRecord, Store};

use super::super::metadata::groups::{Adopted, Committed, Group, GroupChange, GroupCommand};
use super::super::metadata::groups::{GroupTable, Loss, Reader, Record};
use super::super::metadata::{Command, Topology};
use super::super::replication::Replicas;
use super::super::{JobLength, Result};

/// Each has at most 4 KiB of metadata.
const RECORDS_PER_COMMAND: usize = 500;

/// The commands that give the cluster a store's groups. They must follow those for its topics.
/// It blocks.
pub fn adopt(store: &Store) -> Result<Vec<Command>> {
    let mut commands = Vec::new();
    for info in store.groups()?.into_iter().filter(|it| it.kind == GroupKind::Stored) {
        let mut records = store.group(&info.name)?.records()?;
        records.sort_by_key(|record| record.committed.is_none());
        let mut records = records.into_iter().map(from_store).peekable();
        loop {
            let (name, is_auto_created) = (info.name.clone(), info.auto_created);
            let part = records.by_ref().take(RECORDS_PER_COMMAND).collect();
            let change = GroupChange::Adopt(Adopted { name, is_auto_created, records: part });
            let time = info.idle_since.unwrap_or_else(|| store.now());
            commands.push(GroupCommand { time, change }.into());
            if records.peek().is_none() {
                break;
            }
        }
    }
    Ok(commands)
}

/// Deletes a founder's own groups once the cluster has them. They would get no more commits, and so
/// be reported as having missed deletes.
pub(super) async fn forget_adopted(replicas: &Replicas) {
    _ = replicas.consensus.state().wait_for(|state| state.topology.is_founded).await;
    let store = replicas.store.clone();
    let deleted = replicas.host.blocking(JobLength::Long, move || delete_all(&store)).await;
    if let Err(error) = deleted {
        tracing::warn!(%error, "the store keeps groups from before the cluster, which are not used");
    }
}

fn delete_all(store: &Store) -> lastword::Result<()> {
    store.groups()?.iter().try_for_each(|group| store.group(&group.name)?.delete())
}

fn from_store(stored: GroupRecord) -> (String, u32, Record) {
    let mut record = match stored.place {
        GroupPlace::Bare { offset, deletes_applied_to: floor } => {
            Record::begun(offset, Reader::unsettled(floor))
        }
        GroupPlace::Position(position) => {
            let bytes = Checkpoint::from(position).to_bytes();
            Record::begun(position.offset(), Reader::Position(bytes.into()))
        }
    };
    let metadata = stored.metadata;
    record.committed =
        stored.committed.map(|offset| Committed { offset, leader_epoch: None, metadata });
    record.loss = stored.missed_delete_from.map(|from| Loss::MissedDelete { from });
    (stored.topic, stored.queue, record)
}

/// Replaces all groups of a store that has copies of the cluster's topics. Offsets in queues that it
/// lacks are left out. It blocks.
pub fn write_into(groups: &GroupTable, topology: &Topology, store: &Store) -> Result {
    delete_all(store)?;
    for group in groups.all() {
        let records = to_store(group, topology, store)?;
        let origin =
            if group.is_auto_created { GroupOrigin::Automatic } else { GroupOrigin::Explicit };
        store.restore_group(&group.name, origin, &records)?;
    }
    Ok(())
}

fn to_store(group: &Group, topology: &Topology, store: &Store) -> Result<Vec<GroupRecord>> {
    let mut records = Vec::new();
    for (queue, record) in &group.records {
        let Some((topic, number, _)) = topology.queue(*queue) else { continue };
        let copy = match store.topic(&topic.name).and_then(|it| it.queue(number)) {
            Ok(copy) if copy.topic().id() == topic.id => copy,
            Err(error) if error.kind() != lastword::ErrorKind::NotFound => return Err(error.into()),
            _ => continue,
        };
        let place = match &record.reader {
            Reader::Bare { floor, is_settled } => {
                let gone = if *is_settled { 0 } else { copy.delete_watermarks()?.dropped_to };
                GroupPlace::Bare { offset: record.offset, deletes_applied_to: gone.max(*floor) }
            }
            Reader::Position(bytes) => match Checkpoint::from_bytes(bytes)?.get(number) {
                Some(position) => GroupPlace::Position(position),
                None => continue,
            },
        };
        let mut stored = GroupRecord::new(&topic.name, number, place);
        if let Some(committed) = &record.committed {
            (stored.committed, stored.metadata) =
                (Some(committed.offset), committed.metadata.clone());
        }
        if let (Some(Loss::MissedDelete { from }), true) = (record.loss, record.is_bare()) {
            stored.missed_delete_from = Some(from);
        }
        records.push(stored);
    }
    Ok(records)
}
