//! Copies a topic to another directory.

use std::sync::Arc;

use super::{TopicInner, queue_dir};
use crate::env::Dir;
use crate::error::{IoContext, Result};
use crate::format::catalog::{TOPIC_COPY, TOPIC_FILE};
use crate::queue::{BackupReport, Growth};

impl TopicInner {
    /// Makes `dir` a copy in which the queues fit together as they do in a snapshot.
    pub(crate) fn back_up(&self, dir: &Dir, report: &mut BackupReport) -> Result<()> {
        let (layout, images) = self.consistently(|layout| {
            let images = layout.members.iter().zip(&layout.sealed).map(|(member, sealed)| {
                member.log.image(if *sealed { Growth::Sealed } else { Growth::Open })
            });
            Ok((layout.clone(), images.collect::<Result<Vec<_>>>()?))
        })?;
        dir.disk().create_dir(&dir.path).io_context("create", &dir.path)?;
        for (member, image) in layout.members.iter().zip(images) {
            // A queue's files go with it or with its topic, which is no damage.
            let written = image.write(&Arc::new(queue_dir(dir, member.log.number)), report);
            written.map_err(|error| member.log.view().err().unwrap_or(error))?;
        }
        let bytes = layout.file.encode();
        [TOPIC_COPY, TOPIC_FILE].iter().try_for_each(|name| dir.replace(name, &bytes))
    }
}
