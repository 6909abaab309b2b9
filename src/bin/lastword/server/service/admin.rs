//! Operations on the store as a whole.

use std::path::Path;

use lastword::{BackupReport, StagedBackup, Store, StoreConfig, StoreCounters};

use super::settings::Update;
use super::settings::store::{plan, store_defaults};
use super::{Guard, Resource::Cluster, Result};
use crate::model::Operation::{AlterConfigs, Describe, DescribeConfigs};
use crate::model::{OnProgress, Progress, SettingChanges, Settings, StoreSettings, Verified};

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

    pub fn backup(&self, target: &Path, progress: OnProgress<'_>) -> Result<BackupReport> {
        Ok(self.0.store_for_admin()?.backup_with(target, in_bytes(progress))?)
    }

    /// Makes a backup inside the store's directory, to be sent elsewhere.
    pub fn stage_backup(&self, progress: OnProgress<'_>) -> Result<StagedBackup> {
        let staged = self.0.store_for_admin()?.stage_backup(in_bytes(progress))?;
        let BackupReport { topics, messages, .. } = staged.report();
        tracing::info!(topics, messages, "made a backup for a client to download");
        Ok(staged)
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

fn in_bytes(
    progress: OnProgress<'_>,
) -> impl FnMut(lastword::Progress) -> std::ops::ControlFlow<()> {
    |it| progress(Progress { done: it.done, total: it.total })
}
