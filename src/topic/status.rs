//! What a topic's files do not say, and only the process that writes it knows.

use super::TopicInner;
use crate::compaction::Member;
use crate::format::status::{QueueReport, WriterStatus};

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
            return env.writers_status().map_or(Self::Absent, Self::Another);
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

    pub(super) fn is_compacting(&self, member: &Member) -> bool {
        match self {
            Self::Another(status) => status.compacting.contains(&member.log.identity),
            _ => member.is_compacting(),
        }
    }

    /// Trouble that this process has met itself comes first.
    pub(super) fn note(&self, member: &Member) -> QueueReport {
        let shown = match self {
            Self::ThisProcess { .. } => return own_note(member),
            Self::Another(status) => status.queues.get(&member.log.identity).cloned(),
            Self::Absent => None,
        };
        let shown = shown.unwrap_or_default();
        QueueReport { error: member.trouble().or(shown.error), ..shown }
    }
}

fn own_note(member: &Member) -> QueueReport {
    QueueReport {
        pinned: member.log.pinned_from().is_some(),
        fully_compacted_to: member.log.erased_despite_retired(),
        obsolete_since: member.log.retired_since(),
        error: member.trouble(),
    }
}

impl TopicInner {
    /// The notes on those of its queues that something holds back.
    pub(crate) fn notes(&self) -> impl Iterator<Item = (u64, QueueReport)> + use<> {
        let notes = self.members().into_iter().map(|it| (it.log.identity, own_note(&it)));
        notes.filter(|(_, note)| !note.is_empty())
    }
}
