//! Keeping read-only topics up to date with the process that writes them.
//!
//! Queues are loaded one after another, so a transaction may commit in between. The writer numbers
//! its commits, and gives one all of its markers before the next gets any. So a first round finds
//! the last commit, and a second loads each queue up to just that one.

use std::sync::Arc;

use super::{Layout, TopicEdit, TopicInner};
use crate::error::{ErrorKind, Result};
use crate::format::catalog::{QueueNode, TOPIC_FILE, TopicFile};
use crate::format::transaction::TransactionOutcome;
use crate::format::transaction_state::LastCommit;
use crate::fs::TimelineFile;
use crate::log::{Log, MAX_READ_ATTEMPTS};
use crate::sync::rank;

/// Brings topics of one store up to date, so that together they show no part of a transaction.
pub(crate) fn refresh(topics: &[&TopicInner]) -> Result<()> {
    let Some(first) = topics.first().filter(|first| first.dir.env.read_only) else {
        return topics.iter().try_for_each(|topic| topic.layout().map(drop));
    };
    let _visibility = first.dir.env.decisions.visibility.write();
    let _journal = scopeguard::guard(&first.context.commit.journal, |it| it.forget_read());
    rank::restart(|| {
        TimelineFile::refresh(&first.dir.env.root())?;
        for _ in 0..MAX_READ_ATTEMPTS {
            if try_refresh(topics)? {
                return Ok(());
            }
        }
        Err(first.dir.stale_error())
    })
}

/// Says whether the topics are consistent afterwards.
fn try_refresh(topics: &[&TopicInner]) -> Result<bool> {
    let load_up_to = |last_commit| {
        topics.iter().try_for_each(|topic| reload(&TopicEdit::lock(topic), last_commit))?;
        Ok(topics.iter().map(|topic| topic.logs()).collect::<Result<Vec<_>>>()?.concat())
    };
    let greatest = |logs: &[Arc<Log>]| last_commits(logs).map(|commit| commit.number).max();
    if let Some(last) = greatest(&load_up_to(u64::MAX)?) {
        let logs = load_up_to(last)?;
        // A queue whose manifest has passed that commit cannot be loaded as it was before.
        if greatest(&logs) > Some(last) {
            return Ok(false);
        }
        // The writer may be between two markers of a commit, or may have stopped there.
        let waiting: Vec<_> =
            logs.iter().filter(|log| log.transactions().has_undecided()).collect();
        for commit in last_commits(&logs) {
            waiting.iter().for_each(|log| {
                log.transactions().decide(commit.id, TransactionOutcome::Committed, 0)
            });
        }
        waiting.iter().for_each(|log| log.ends.notify());
    }
    topics.iter().try_fold(true, |all, topic| Ok(all && is_consistent(topic)?))
}

fn last_commits(logs: &[Arc<Log>]) -> impl Iterator<Item = LastCommit> {
    logs.iter().filter_map(|log| log.transactions().with_states(|states| states.last_commit))
}

/// Completes the first load of a topic, which is of each queue on its own.
pub(super) fn finish_open(topic: &TopicInner) -> Result<()> {
    let has_commits = last_commits(&topic.logs()?).next().is_some();
    if has_commits || !is_consistent(topic)? { refresh(&[topic]) } else { Ok(()) }
}

/// Queues are loaded one after another, and compaction removes a parent's message for a child's. So
/// they are consistent only if no parent has changed since, and no other queue was split or merged.
fn is_consistent(topic: &TopicInner) -> Result<bool> {
    let layout = topic.layout()?;
    for (queue, has_children) in layout.queues.iter().zip(&layout.has_children) {
        if *has_children && queue.is_stale()? {
            return Ok(false);
        }
    }
    Ok(read_manifest(topic)?.encode() == layout.file.encode())
}

fn reload(edit: &TopicEdit<'_>, last_commit: u64) -> Result<()> {
    let (topic, earlier, file) = (edit.topic, edit.topic.layout()?, read_manifest(edit.topic)?);
    topic.context.config.store(file.config);
    let load = |node: &QueueNode| {
        let known = earlier.index_of(node.number).map(|index| &earlier.queues[index]);
        match known.filter(|queue| queue.log.queue_id == node.queue_id) {
            Some(queue) => queue.refresh(last_commit).map(|()| queue.clone()),
            None => Ok(topic.open_queue(node)),
        }
    };
    let queues = file.nodes.iter().map(load).collect::<Result<_>>()?;
    let layout = edit.install(Layout::new(topic.dir.clone(), file, queues));
    for queue in &earlier.queues {
        layout.index_of_log(&queue.log).err().into_iter().for_each(|why| queue.shut_down(why));
    }
    Ok(())
}

fn read_manifest(TopicInner { dir, .. }: &TopicInner) -> Result<TopicFile> {
    match dir.load(TOPIC_FILE, TopicFile::decode) {
        Err(_) if dir.is_gone() => Err(dir.error(ErrorKind::NotFound, "it was deleted")),
        file => file,
    }
}
