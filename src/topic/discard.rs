//! Giving up a replica's content. Descendants are emptied before their ancestors and filled after
//! them, so no queue ever holds messages above a vacant one.

use super::{Layout, TopicEdit};
use crate::error::{ErrorKind, Result};
use crate::log::Log;

impl TopicEdit<'_> {
    pub(crate) fn discard(self, log: &Log) -> Result<()> {
        let (layout, index) = (&self.layout, self.layout.index_of_log(log)?);
        let is_in_use = |index: &usize| {
            let (log, node) = (&layout.logs[*index], &layout.file.nodes[*index]);
            log.leads() || !log.is_blank(node.first_offset)
        };
        if let Some(descendant) = layout.descendants(index).into_iter().rfind(is_in_use) {
            let text = format_args!("its descendant, queue {descendant}, must be discarded first");
            return Err(log.dir.error(ErrorKind::InvalidInput, text));
        }
        layout.queues[index].discard(&layout.dir, layout.file.nodes[index].first_offset)
    }
}

impl Layout {
    /// Fails if a queue has a vacant ancestor, without which its table would lack keys.
    pub(crate) fn check_ancestors_present(&self, index: usize) -> Result<()> {
        let vacant = self.ancestors(index).into_iter().find(|it| self.logs[*it].ends.is_vacant());
        vacant.map_or(Ok(()), |ancestor| {
            let text =
                format_args!("its ancestor, queue {ancestor}, is vacant; install that first");
            Err(self.logs[index].dir.error(ErrorKind::InUse, text))
        })
    }
}
