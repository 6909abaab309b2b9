//! Makes a plain store the first node of a cluster, with all that it holds.
//!
//! Every step may be repeated, since a crash or a lost controller starts the founding again. Until
//! that has ended, no node makes its store match the metadata.

use lastword::TransactionOutcome::Aborted;
use lastword::{Bytes, ErrorKind, Queue, Role, Store, Topic, TransactionState};

use super::admin::DEFAULT_REPLICAS;
use super::metadata::{Adopted, Command, NewTopic, Row, TopologyCommand, Versioned};
use super::{Error, MemberId, Result, consensus, groups};

/// The host tables that every node has: the users with their permissions, and the logins' secret.
const TABLES: [&str; 2] = ["access", "login"];

/// Refuses a store that could not found a cluster, while it can still be repaired or served alone.
/// It blocks.
pub fn check_before_joining(store: &Store) -> Result {
    if consensus::is_member(store)? { Ok(()) } else { check(store) }
}

fn check(store: &Store) -> Result {
    for queue in queues(store)? {
        if let Some(damage) = queue.stats()?.trouble.filter(|it| it.kind() == ErrorKind::Damaged) {
            return Err(damage.into());
        }
        if queue.replica().is_vacant() {
            let text =
                format_args!("{} lacks its messages, so it cannot found a cluster", name(&queue));
            return Err(Error::refused(ErrorKind::InvalidInput, text));
        }
    }
    tables(store).map(drop)
}

/// Readies the store's queues, and returns the commands that describe the store. It blocks.
pub fn adopt(store: &Store, holder: MemberId) -> Result<Vec<Command>> {
    check(store)?;
    end_transactions(store)?;
    let mut commands = vec![
        TopologyCommand::Configure(Versioned { version: 0, value: store.stored_config() }),
        TopologyCommand::WriteTables(Versioned { version: 0, value: tables(store)? }),
    ];
    for name in store.topic_names()? {
        commands
            .push(TopologyCommand::CreateTopic(adopt_topic(&store.topic(&name)?, holder)?.into()));
    }
    Ok(commands.into_iter().map(Command::from).chain(groups::adopt(store)?).collect())
}

fn name(queue: &Queue) -> String {
    format!("topic {:?} queue {}", queue.topic().name(), queue.number())
}

pub(super) fn queues(store: &Store) -> Result<Vec<Queue>> {
    let mut queues = Vec::new();
    for name in store.topic_names()? {
        queues.extend(store.topic(&name)?.queues()?);
    }
    Ok(queues)
}

fn tables(store: &Store) -> Result<Vec<(String, Vec<Row>)>> {
    let read = |name: &str| {
        let rows = store.host_table(name)?.rows()?.into_iter().map(|row| {
            let key = Bytes::copy_from_slice(row.key().unwrap_or_default());
            (key, row.value().map(Bytes::copy_from_slice))
        });
        Ok((name.to_owned(), rows.collect()))
    };
    TABLES.into_iter().map(read).collect()
}

/// The cluster knows none of the store's producers, so none of them could end its transaction.
fn end_transactions(store: &Store) -> Result {
    let queues = queues(store)?;
    for queue in &queues {
        // Another host has replicated it. This is its only replica now, so all of it counts.
        let (replica, offsets) = (queue.replica(), queue.offsets()?);
        if replica.role() != Role::Alone && offsets.last_stable < offsets.written {
            let epoch = replica.epoch().saturating_add(1);
            replica.lead(epoch)?;
            queue.flush()?;
            replica.set_high_watermark(epoch, u64::MAX)?;
        }
    }
    for producer in store.describe_producers()? {
        if producer.state == TransactionState::Open {
            store.producer(&producer.name, producer.producer).abort()?;
        }
    }
    for queue in &queues {
        let replica = queue.replica();
        for open in queue.open_transactions()? {
            match replica.end_transaction(replica.epoch(), open.id, Aborted) {
                // The store ends its own in the background.
                Err(error) if error.kind() == ErrorKind::InvalidInput => {
                    return Err(Error::unavailable(error));
                }
                marker => drop(marker?),
            }
        }
    }
    Ok(store.flush()?)
}

fn adopt_topic(topic: &Topic, holder: MemberId) -> Result<NewTopic> {
    let (queues, lineage) = (topic.queues()?, topic.lineage()?);
    // The messages of a restored store have the epochs of the cluster that it was taken from.
    let mut epoch = 0;
    for replica in queues.iter().map(Queue::replica) {
        epoch = epoch.max(replica.epoch()).max(replica.end_of_epoch(u32::MAX)?.epoch);
    }
    for replica in queues.iter().map(Queue::replica) {
        if replica.role() == Role::Leader {
            replica.set_high_watermark(replica.epoch(), u64::MAX)?;
        }
        replica.follow(epoch)?;
    }
    let end_of =
        |parent: &u32| Ok((*parent, topic.queue(*parent)?.replica().end_of_epoch(u32::MAX)?));
    let (first, made) = lineage.split_at(lineage.partition_point(|it| it.parents.is_empty()));
    let reshapes = made.chunk_by(|a, b| a.parents == b.parents);
    let reshapes = reshapes.map(|children| children[0].parents.iter().map(end_of).collect());
    let adopted = Adopted {
        holder,
        epoch,
        queues: first.iter().map(|it| it.queue).collect(),
        reshapes: reshapes.collect::<Result<_>>()?,
    };
    Ok(NewTopic {
        name: topic.name().into(),
        id: topic.id(),
        config: topic.config(),
        properties: lastword::Properties::clone(&topic.properties()),
        replicas: DEFAULT_REPLICAS,
        adopted: Some(adopted),
    })
}
