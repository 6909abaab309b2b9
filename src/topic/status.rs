//! The state that only the process that writes the store knows, for statistics in any process.

use super::TopicInner;
use crate::compaction::QueueCompactor;
use crate::format::status::{QueueReport, WriterStatus};
use crate::fs::StatusWriter;

pub(super) struct WriterProcess {
    pub is_paused: bool,
    is_this_process: bool,
    /// In a read-only store, the status file of the writer, if one is running.
    status: Option<WriterStatus>,
}

impl WriterProcess {
    pub(super) fn of(TopicInner { dir, control, .. }: &TopicInner) -> Self {
        if !dir.env.read_only {
            return Self { is_paused: control.is_paused(), is_this_process: true, status: None };
        }
        let status = StatusWriter::read(&dir.env);
        let is_paused = status.as_ref().is_some_and(|status| status.paused);
        Self { is_paused, is_this_process: false, status }
    }

    pub(super) fn is_absent(&self) -> bool {
        !self.is_this_process && self.status.is_none()
    }

    pub(super) fn is_compacting(&self, queue: &QueueCompactor) -> bool {
        match &self.status {
            Some(status) => status.compacting.contains(&queue.log.queue_id),
            None => queue.is_running(),
        }
    }

    /// The writer's report on a queue. An error that this process has met itself comes first.
    pub(super) fn report(&self, queue: &QueueCompactor) -> QueueReport {
        if self.is_this_process {
            let report = queue.report();
            return QueueReport { error: report.error.or_else(|| queue.log.damage()), ..report };
        }
        let report = self.status.as_ref().and_then(|status| status.queues.get(&queue.log.queue_id));
        let report = report.cloned().unwrap_or_default();
        QueueReport {
            error: queue.log.error().or_else(|| queue.log.damage()).or(report.error),
            ..report
        }
    }
}
