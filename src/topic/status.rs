//! What a topic's files do not say, and only the process that writes it knows.

use super::TopicInner;
use crate::compaction::QueueCompactor;
use crate::format::status::{QueueReport, WriterStatus};
use crate::fs::StatusWriter;

/// Where statistics learn of it.
pub(super) enum Writer {
    ThisProcess { paused: bool },
    Another(WriterStatus),
    Absent,
}

impl Writer {
    pub(super) fn of(topic: &TopicInner) -> Self {
        let env = &topic.dir.env;
        if env.read_only {
            return StatusWriter::read(env).map_or(Self::Absent, Self::Another);
        }
        Self::ThisProcess { paused: topic.control.is_paused() }
    }

    pub(super) fn is_absent(&self) -> bool {
        matches!(self, Self::Absent)
    }

    pub(super) fn is_paused(&self) -> bool {
        matches!(
            self,
            Self::ThisProcess { paused: true } | Self::Another(WriterStatus { paused: true, .. })
        )
    }

    pub(super) fn is_compacting(&self, member: &QueueCompactor) -> bool {
        match self {
            Self::Another(status) => status.compacting.contains(&member.log.queue_id),
            _ => member.is_running(),
        }
    }

    /// Trouble that this process has met itself comes first.
    pub(super) fn note(&self, member: &QueueCompactor) -> QueueReport {
        let shown = match self {
            Self::ThisProcess { .. } => return member.report(),
            Self::Another(status) => status.queues.get(&member.log.queue_id).cloned(),
            Self::Absent => None,
        };
        let shown = shown.unwrap_or_default();
        QueueReport { error: member.log.error().or(shown.error), ..shown }
    }
}
