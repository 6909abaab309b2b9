//! Keeping a read-only topic up with the process that writes it.

use std::sync::Arc;

use super::layout::Layout;
use super::{TopicInner, open_queue};
use crate::compaction::Member;
use crate::error::{ErrorKind, Result};
use crate::format::catalog::{QueueNode, TOPIC_FILE, TopicFile};
use crate::queue::MAX_TRIES;
use crate::sync::Ordering;

impl TopicInner {
    pub(crate) fn refresh(&self) -> Result<()> {
        if !self.dir.env.read_only {
            return self.layout().map(drop);
        }
        let _changing = self.changing.lock();
        self.dir.env.refresh_timeline()?;
        for _ in 0..MAX_TRIES {
            self.observe()?;
            if self.fits_together()? {
                return Ok(());
            }
        }
        Err(self.dir.overtaken())
    }

    /// Queues are read one after another, and compaction across a lineage removes a parent's
    /// message for a child's. So all were read in time only if no sealed queue has changed since,
    /// and no other was sealed.
    pub(super) fn fits_together(&self) -> Result<bool> {
        let layout = self.layout()?;
        for (member, _) in layout.members.iter().zip(&layout.sealed).filter(|(_, sealed)| **sealed)
        {
            if member.log.is_stale()? {
                return Ok(false);
            }
        }
        Ok(self.read_file()?.encode() == layout.file.encode())
    }

    fn observe(&self) -> Result<()> {
        let (earlier, file) = (self.layout()?, self.read_file()?);
        self.context.config.store(file.config);
        let members = file.nodes.iter().map(|node| self.observe_queue(&earlier, node));
        let members = members.collect::<Result<_>>()?;
        let layout = Arc::new(Layout::new(file, members));
        let mut current = self.layout.write();
        self.context.changes.fetch_add(1, Ordering::SeqCst);
        *current = layout.clone();
        drop(current);
        layout.finish_parents();
        self.reshaped.notify(usize::MAX);
        for Member { log, .. } in earlier.members.iter().map(Arc::as_ref) {
            if let Err(dropped) = self.index_of_log(&layout, log) {
                log.abandon(dropped);
            }
        }
        Ok(())
    }

    fn observe_queue(&self, earlier: &Layout, node: &QueueNode) -> Result<Arc<Member>> {
        let known = earlier.index_of(node.number).map(|index| &earlier.members[index]);
        let Some(member) = known.filter(|member| member.log.identity == node.queue_id) else {
            return Ok(open_queue(&self.dir, &self.context, node));
        };
        if member.log.is_stale()? {
            member.log.refresh();
            member.reconsider();
        }
        Ok(member.clone())
    }

    fn read_file(&self) -> Result<TopicFile> {
        match self.dir.load(TOPIC_FILE, TopicFile::decode) {
            Err(_) if self.dir.is_gone() => {
                Err(self.dir.error(ErrorKind::NotFound, "it was deleted"))
            }
            file => file,
        }
    }
}
