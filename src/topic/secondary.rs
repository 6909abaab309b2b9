//! Keeping a read-only topic up to date with the process that writes it.

use super::{Layout, TopicEdit, TopicInner};
use crate::error::{ErrorKind, Result};
use crate::format::catalog::{QueueNode, TOPIC_FILE, TopicFile};
use crate::fs::TimelineFile;
use crate::log::MAX_READ_ATTEMPTS;

pub(crate) fn refresh(topic: &TopicInner) -> Result<()> {
    if !topic.dir.env.read_only {
        return topic.layout().map(drop);
    }
    let edit = TopicEdit::lock(topic);
    let _journal = scopeguard::guard(&topic.context.commit.journal, |it| it.forget_read());
    TimelineFile::refresh(&topic.dir.env.root())?;
    for _ in 0..MAX_READ_ATTEMPTS {
        reload(&edit)?;
        if is_consistent(topic)? {
            return Ok(());
        }
    }
    Err(topic.dir.stale_error())
}

/// Queues are loaded one after another, and compaction removes a parent's message for a child's. So
/// they are consistent only if no parent has changed since, and no other queue was split or merged.
pub(super) fn is_consistent(topic: &TopicInner) -> Result<bool> {
    let layout = topic.layout()?;
    for (queue, has_children) in layout.queues.iter().zip(&layout.has_children) {
        if *has_children && queue.is_stale()? {
            return Ok(false);
        }
    }
    Ok(read_manifest(topic)?.encode() == layout.file.encode())
}

fn reload(edit: &TopicEdit<'_>) -> Result<()> {
    let (topic, earlier, file) = (edit.topic, edit.topic.layout()?, read_manifest(edit.topic)?);
    topic.context.config.store(file.config);
    let load = |node: &QueueNode| {
        let known = earlier.index_of(node.number).map(|index| &earlier.queues[index]);
        match known.filter(|queue| queue.log.queue_id == node.queue_id) {
            Some(queue) => queue.refresh().map(|()| queue.clone()),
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
