//! A consistent copy of a store that is in use.

use std::path::Path;
use std::sync::Arc;

use super::StoreInner;
use super::nesting::{check_outside_store, check_outside_topics};
use super::open::sync_ancestors;
use crate::env::{Dir, TEMPORARY};
use crate::error::{Error, ErrorKind, IoContext, Result};
use crate::format::catalog::STORE_FILE;
use crate::format::timeline;
use crate::queue::BackupReport;
use crate::topic::catalog::{Catalog, INTERNAL, TOPICS, make_directories};

impl StoreInner {
    pub(crate) fn backup(&self, path: &Path) -> Result<BackupReport> {
        self.catalog.check_open()?;
        let (env, owner) =
            (Arc::new(self.dir.env.elsewhere(path)), format!("backup {}", path.display()));
        let target = Dir { env, path: path.into(), owner, topic: None };
        check_outside_store(target.disk(), path, &self.dir.path)?;
        check_outside_topics(target.disk(), path)?;
        make_directories(target.disk(), path)?;
        if !target.list()?.is_empty() {
            let text = format!("{} is not empty, so it cannot take a backup", path.display());
            return Err(Error::new(ErrorKind::AlreadyExists, text));
        }
        // Groups go first, so that none has committed an offset that the copy lacks.
        let catalogs = [(INTERNAL, &*self.internal), (TOPICS, &*self.catalog)];
        let written = self.write_backup(&target, &catalogs);
        if written.is_err() {
            catalogs.iter().for_each(|(namespace, _)| _ = target.remove_tree(&draft(namespace)));
        }
        written
    }

    /// Until all is copied, nothing has a name that would let the copy pass for a store.
    fn write_backup(&self, target: &Dir, catalogs: &[(&str, &Catalog)]) -> Result<BackupReport> {
        let mut report = BackupReport::default();
        for (namespace, catalog) in catalogs {
            // The last report stands, so the engine's own topics are not counted.
            report = copy_topics(catalog, &target.child(&draft(namespace)))?;
        }
        for (namespace, _) in catalogs {
            let from = target.path.join(draft(namespace));
            target
                .disk()
                .rename(&from, &target.path.join(namespace))
                .io_context("rename", &from)?;
        }
        target.replace(timeline::FILE_NAME, &self.dir.env.time.timeline().encode())?;
        target.sync().and_then(|()| sync_ancestors(target.disk(), &target.path))?;
        let file = *self.file.lock();
        target.replace(STORE_FILE, &file.encode()).map(|()| report)
    }
}

fn draft(namespace: &str) -> String {
    format!("{namespace}{TEMPORARY}")
}

fn copy_topics(catalog: &Catalog, dir: &Dir) -> Result<BackupReport> {
    let mut report = BackupReport::default();
    make_directories(dir.disk(), &dir.path)?;
    for name in catalog.names()? {
        // A topic or a queue may be deleted at any time. What is left of the topic is copied anew.
        while let Some(core) = unless_gone(catalog.get(&name))? {
            let directory = core.dir.path.file_name().unwrap_or_default().to_string_lossy();
            let mut with_topic = BackupReport { topics: report.topics + 1, ..report };
            let copied = core.back_up(&dir.of_topic(&name, &directory), &mut with_topic);
            if unless_gone(copied)?.is_some() {
                report = with_topic;
                break;
            }
            dir.remove_tree(&directory)?;
        }
    }
    dir.sync().map(|()| report)
}

fn unless_gone<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}
