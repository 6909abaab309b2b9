//! Operations on the store as a whole.

use std::path::Path;

use lastword::{BackupReport, StagedBackup, StagingDir, Store, StoreConfig, StoreCounters};

use super::settings::Update;
use super::settings::store::{plan, store_defaults};
use super::{Guard, Resource::Cluster, Result};
use crate::model::Operation::{AlterConfigs, Describe, DescribeConfigs};
use crate::model::{OnProgress, Progress, SettingChanges, Settings, StoreSettings, Verified};
use crate::server::cluster::backup;

/// A backup that waits to be sent. Dropping it removes its files, and blocks.
pub struct Download {
    pub staged: StagedBackup,
    /// In a cluster, where it was put together.
    _dir: Option<StagingDir>,
}

#[derive(Clone, Debug)]
pub struct Admin(pub(super) Guard);

impl Admin {
    pub fn settings(&self) -> Result<StoreSettings> {
        let store = self.0.store(DescribeConfigs, Cluster)?;
        self.0.check_current().map(|()| settings_of(store.stored_config()))
    }

    /// The settings in force, with those of this run.
    pub fn config(&self) -> Result<StoreConfig> {
        let store = self.0.store(DescribeConfigs, Cluster)?;
        self.0.check_current().map(|()| store.config())
    }

    /// Stores all of the changes, or none.
    pub fn alter(&self, changes: &SettingChanges) -> Result<StoreSettings> {
        self.0.check(AlterConfigs, Cluster)?;
        let config = self.0.catalog().alter_store(&|config| apply(changes, config))?;
        tracing::info!(%changes, "changed the store's settings");
        Ok(settings_of(config))
    }

    /// Checks an update in Kafka's form, and returns what [`Self::alter`] needs to make it.
    pub fn plan(&self, update: &Update) -> Result<SettingChanges> {
        plan(self.0.store(AlterConfigs, Cluster)?.stored_config(), update)
    }

    pub fn counters(&self) -> Result<StoreCounters> {
        self.0.store(Describe, Cluster).map(Store::counters)
    }

    /// With no background thread, syncing, expiry and compaction are left to the host.
    pub fn maintain_if_unattended(&self) {
        if self.0.config().compaction_threads == 0 {
            // The engine logs a queue's failure, which need not stop appends to the others.
            _ = self.0.store_for_admin().map(Store::maintain);
        }
    }

    /// Checks what a backup or a verification needs, before either waits for its turn.
    pub fn check_admin(&self) -> Result {
        self.0.store_for_admin().map(drop)
    }

    /// Makes a backup inside the store's directory, to be sent elsewhere.
    pub fn stage_backup(&self, progress: OnProgress<'_>) -> Result<Download> {
        let store = self.0.store_for_admin()?;
        let (staged, _dir) = match self.0.cluster() {
            None => (store.stage_backup(in_bytes(progress))?, None),
            Some(node) => backup::stage(&node.replicas, &mut || progress(Progress::default()))
                .map(|(staged, dir)| (staged, Some(dir)))?,
        };
        let BackupReport { topics, messages, .. } = staged.report();
        tracing::info!(topics, messages, "made a backup for a client to download");
        Ok(Download { staged, _dir })
    }

    /// [`verify`] for a caller of the server, which holds the store in `dir`.
    pub fn verify(
        &self,
        dir: &Path,
        topic: Option<&str>,
        progress: OnProgress<'_>,
    ) -> Result<Verified> {
        self.check_admin().and_then(|()| verify(dir, topic, progress))
    }
}

fn settings_of(config: StoreConfig) -> StoreSettings {
    let both = config.with_defaults(store_defaults()).settings().into_iter().zip(config.settings());
    let differing = both.filter(|(served, stored)| served != stored);
    StoreSettings {
        stored: Settings::new(config.settings(), |name| config.is_set(name)),
        under_serve: differing.map(|((name, value), _)| (name.into(), value)).collect(),
    }
}

/// Checks what can be checked without a store.
pub fn check_store_changes(changes: &SettingChanges) -> Result {
    Ok(apply(changes, &mut StoreConfig::default())?)
}

fn apply(changes: &SettingChanges, config: &mut StoreConfig) -> lastword::Result<()> {
    changes.unset.iter().try_for_each(|name| config.unset(name))?;
    changes.set.iter().try_for_each(|(name, value)| config.set(name, &value.0))?;
    config.validate()
}

/// It takes a directory, since a store may be too damaged to open.
pub fn verify(dir: &Path, topic: Option<&str>, progress: OnProgress<'_>) -> Result<Verified> {
    let report = Store::options().verify_with(dir, topic, in_bytes(progress))?;
    Ok(Verified {
        queues: report.queues,
        segments: report.segments,
        messages: report.messages,
        bytes: report.bytes,
        damage: report.damage.iter().map(ToString::to_string).collect(),
        rebuildable: report.rebuildable.iter().map(|file| file.display().to_string()).collect(),
    })
}

pub fn in_bytes(
    progress: OnProgress<'_>,
) -> impl FnMut(lastword::Progress) -> std::ops::ControlFlow<()> {
    |it| progress(Progress { done: it.done, total: it.total })
}
