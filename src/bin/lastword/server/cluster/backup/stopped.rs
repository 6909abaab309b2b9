//! A backup of one node's directory, for when a majority is lost for good.

use std::ops::ControlFlow;
use std::path::Path;
use std::{fs, io};

use lastword::{BackupReport, ErrorKind, Progress, Queue, Store};

use super::super::consensus::storage::{self, Found};
use super::super::metadata::{QueueState, State, TransactionTable};
use super::super::{Error, MemberId, Result, consensus};
use super::{Fate, end_transactions, fate, finish, open_scratch};

/// The directory within the target in which the copy is made.
const UNFINISHED: &str = "unfinished.tmp";
/// The file without which a directory is no store.
const STORE_FILE: &str = "store";

/// What the node's directory does not have of the cluster.
pub enum Shortfall {
    /// The queue of this topic and number, or some of it.
    Queue(String, u32),
    /// The outcome of a transaction in that queue, which the copy therefore aborts.
    Outcome(String, u32),
    /// Its metadata, and so its groups, the outcomes of open transactions, and the knowledge
    /// of which queues are whole.
    Metadata(String),
}

/// Makes a plain store in `target`, an empty directory, of the replicas in `node`. It blocks.
pub fn copy_node(
    node: &Store,
    target: &Path,
    progress: impl FnMut(Progress) -> ControlFlow<()>,
) -> Result<(BackupReport, Vec<Shortfall>)> {
    let unfinished = scopeguard::guard(target.join(UNFINISHED), |dir| _ = fs::remove_dir_all(dir));
    let stored = storage::load(node)?;
    let report = node.backup_standalone(&*unfinished, progress)?;
    let copy = open_scratch(&unfinished)?;
    let shortfalls = match stored {
        Found::Intact(stored) => {
            let member = stored.identity.as_ref().map(|it| it.member).unwrap_or_default();
            let state = storage::replay(*stored);
            let state = state.map_err(|error| Error::refused(ErrorKind::Unsupported, error))?;
            let shortfalls = shortfalls(node, member, &state)?;
            // Until then the founder's own store is all that there is.
            if state.topology.is_founded {
                finish(&copy, &state)?;
            }
            shortfalls
        }
        Found::Lost { cause, .. } => {
            end_transactions(&copy, &TransactionTable::default())?;
            vec![Shortfall::Metadata(cause)]
        }
    };
    consensus::forget(&copy)?;
    copy.close()?;
    publish(&unfinished, target).map_err(|error| {
        Error::refused(ErrorKind::Io, format_args!("cannot fill {}: {error}", target.display()))
    })?;
    Ok((report, shortfalls))
}

fn shortfalls(node: &Store, member: MemberId, state: &State) -> Result<Vec<Shortfall>> {
    let mut found = Vec::new();
    for (topic, number, wanted) in state.topology.queues() {
        let queue = node.topic_with_id(topic.id).and_then(|topic| topic.queue(number));
        match queue.ok().filter(|queue| is_whole(queue, member, wanted)) {
            None => found.push(Shortfall::Queue(topic.name.clone(), number)),
            Some(queue) => {
                let mut open = queue.open_transactions()?.into_iter();
                if open.any(|it| matches!(fate(&state.transactions, it.id), Fate::Forgotten)) {
                    found.push(Shortfall::Outcome(topic.name.clone(), number));
                }
            }
        }
    }
    Ok(found)
}

/// Whether the cluster has counted on this replica. It may still lack the latest writes.
fn is_whole(queue: &Queue, member: MemberId, state: &QueueState) -> bool {
    let has_all = |end: u64| queue.offsets().is_ok_and(|offsets| offsets.written >= end);
    state.is_sound(member) && state.sealed.is_none_or(|sealed| has_all(sealed.end))
}

/// Moves a store up into `target`, which is no store until all of it is there.
fn publish(from: &Path, target: &Path) -> io::Result<()> {
    let sync = || fs::File::open(target)?.sync_all();
    let entries = fs::read_dir(from)?.collect::<io::Result<Vec<_>>>()?;
    for entry in entries.iter().filter(|entry| entry.file_name() != STORE_FILE) {
        fs::rename(entry.path(), target.join(entry.file_name()))?;
    }
    sync()?;
    fs::rename(from.join(STORE_FILE), target.join(STORE_FILE)).and_then(|()| sync())
}
