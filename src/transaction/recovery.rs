//! Ending the transactions that an earlier run has left open.

use std::collections::BTreeMap;

use super::commit::judge;
use super::participant::Participant;
use super::settlement::Decision;
use super::{Commit, Coordinator};
use crate::error::{Error, ErrorKind, Result};
use crate::format::transaction::TransactionOutcome::{Aborted, Committed};
use crate::format::transaction_record::{CommitRecord, StateEdit};
use crate::log::OpenTransaction;
use crate::sync::Ordering;
use crate::topic::{self, TopicInner};

/// Follows an open of the store, or a reopen of a queue.
pub(super) fn recover(coordinator: &Coordinator) -> Result<()> {
    if coordinator.env.read_only {
        return recover_secondary(coordinator);
    }
    let has_open = || coordinator.finder().logs().any(|log| log.transactions().has_undecided());
    if coordinator.table.exists() || has_open() {
        resolve(coordinator)?;
        search_if_asked(coordinator);
        coordinator.settlement.write_markers(&coordinator.finder());
        // With no threads, nothing else might end a transaction whose time is up.
        coordinator.schedule(coordinator.producers.maintain(coordinator)?);
    }
    Ok(())
}

/// Decides all commits that can be decided, and has lookups fail for those that stay in doubt.
pub(super) fn resolve(coordinator: &Coordinator) -> Result<()> {
    coordinator.load().inspect_err(|cause| doubt_all(coordinator, cause))?;
    reopen_internal_queues(coordinator);
    coordinator.advance_commits();
    note_doubts(coordinator);
    Ok(())
}

fn note_doubts(coordinator: &Coordinator) {
    let in_doubt = coordinator.commits().into_iter().filter(|commit| commit.is_in_doubt());
    coordinator.env.decisions.set_doubts(in_doubt.map(|it| (it.id, unreachable_queue())).collect());
}

/// Without the records, any of the store's open transactions may have committed.
fn doubt_all(coordinator: &Coordinator, cause: &Error) {
    let finder = coordinator.finder();
    let open = finder.logs().flat_map(|log| log.transactions().open());
    let own = open.filter(|open| coordinator.owns(open.id));
    coordinator.env.decisions.set_doubts(own.map(|open| (open.id, cause.clone())).collect());
}

fn unreachable_queue() -> Error {
    let text = "another of its queues has failed; reopen, repair or delete that one";
    Error::new(ErrorKind::QueueFailed, text)
}

/// A commit may be waiting for the groups' queue or the coordinator's own, which no user can reach
/// to reopen. What fails again is reported by its next use.
fn reopen_internal_queues(coordinator: &Coordinator) {
    let mut logs = Vec::new();
    let is_complete = coordinator.catalogs[1].collect_logs(&mut logs);
    if !is_complete || logs.iter().any(|log| log.health.has_failed()) {
        _ = coordinator.table.reopen_if_failed();
        _ = coordinator.groups.load();
    }
}

/// Reads the table. In the process that writes, it then decides all that can be decided.
pub(super) fn load(coordinator: &Coordinator) -> Result<()> {
    let _lock = coordinator.settlement.lock();
    if coordinator.is_loaded.load(Ordering::Acquire) {
        return Ok(());
    }
    let (edits, finder) = (coordinator.table.load()?, coordinator.finder());
    for edit in edits {
        match edit {
            StateEdit::Producer { name, record: Some(record) } => {
                coordinator.producers.restore(&name, record);
            }
            StateEdit::Commit { slot, record: Some(record) } if !coordinator.env.read_only => {
                let commit = Commit::recorded(slot, record);
                coordinator.commits.lock().insert(commit.id, commit);
            }
            _ => {}
        }
    }
    if !coordinator.env.read_only {
        observe_commit_numbers(coordinator);
        coordinator.commits().iter().for_each(|commit| _ = commit.advance(coordinator, &finder));
        coordinator.env.decisions.request_search();
        note_doubts(coordinator);
    }
    coordinator.is_loaded.store(true, Ordering::Release);
    Ok(())
}

fn observe_commit_numbers(coordinator: &Coordinator) {
    let finder = coordinator.finder();
    let commits =
        finder.logs().filter_map(|log| log.transactions().with_states(|it| it.last_commit));
    coordinator.settlement.observe_commit(commits.map(|it| it.number).max().unwrap_or(0));
}

/// Aborts the store's own transactions that are open in a queue, and that nothing stands behind.
/// Only a queue that leads is sure to have the marker of a commit that was forgotten.
pub(super) fn search_if_asked(coordinator: &Coordinator) {
    let _lock = coordinator.settlement.lock();
    if !coordinator.env.decisions.take_search_request() {
        return;
    }
    observe_commit_numbers(coordinator);
    let (finder, mut orphans) = (coordinator.finder(), BTreeMap::<_, Vec<_>>::new());
    for log in finder.logs().filter(|log| log.ends.has_transactions() && log.leads()) {
        // No other store writes a commit's part to a queue that is not replicated. Its id may
        // still not tell, since a repair can give the store another seed.
        let is_alone = log.current().manifest.replica.is_none();
        let is_own =
            |it: &OpenTransaction| coordinator.owns(it.id) || (is_alone && it.producer.is_none());
        for open in log.transactions().open().into_iter().filter(is_own) {
            if coordinator.outcome(open.id).is_ok_and(|outcome| outcome == Some(Aborted)) {
                orphans.entry(open.id).or_default().push(Participant::of(log, open.first_offset));
            }
        }
    }
    for (id, participants) in orphans {
        tracing::info!(transaction = %id, "aborted a transaction that was left open");
        let decision = Decision { id, outcome: Aborted, participants, slot: None };
        coordinator.settlement.publish(decision, &finder);
    }
}

/// Shows the commits whose markers the writer has not left behind. Nothing is aborted, since the
/// writer may be running, and what is undecided stays hidden anyway.
fn recover_secondary(coordinator: &Coordinator) -> Result<()> {
    let topics = coordinator.catalogs.iter().flat_map(|catalog| catalog.topics());
    let has_undecided = |topic: &TopicInner| {
        topic.last_layout().logs.iter().any(|it| it.transactions().has_undecided())
    };
    let topics: Vec<_> = topics.filter(|topic| has_undecided(topic)).collect();
    if topics.is_empty() {
        return Ok(());
    }
    let (finder, mut doubts) = (coordinator.finder(), BTreeMap::new());
    let edits = coordinator.table.load().inspect_err(|cause| {
        // Any other error comes from a writer that is at work, and so will write the markers.
        if cause.kind() == ErrorKind::Damaged {
            doubt_all(coordinator, cause);
        }
    });
    for edit in edits? {
        let StateEdit::Commit { record: Some(CommitRecord { id, queues }), .. } = edit else {
            continue;
        };
        let mut participants: Vec<_> = queues.into_iter().map(Participant::recorded).collect();
        match judge(id, &mut participants, &finder) {
            Some(Committed) => coordinator.env.decisions.insert(id, Committed),
            Some(Aborted) => {}
            None => _ = doubts.insert(id, unreachable_queue()),
        }
    }
    coordinator.env.decisions.set_doubts(doubts);
    topics.iter().map(|topic| topic::refresh(&[topic])).fold(Ok(()), Result::and)
}
