//! Whether a log has failed, or is known to be damaged.

use crate::error::{Error, Result};
use crate::sync::Mutex;

#[derive(Default)]
pub(crate) struct Health(Mutex<HealthState>);

#[derive(Default)]
pub(super) enum HealthState {
    #[default]
    Healthy,
    /// A listed segment was missing or short at the open. The rest of the log works.
    Damaged(Error),
    /// Nothing may be written, synced or committed until the log is reopened.
    Failed(Error),
}

impl Health {
    pub(super) fn set(&self, state: HealthState) {
        *self.0.lock() = state;
    }

    /// Fails the log with `error`, unless it has failed already. Returns the first failure.
    pub(super) fn fail(&self, error: impl FnOnce() -> Error) -> Error {
        self.check().err().unwrap_or_else(|| {
            let error = error();
            self.set(HealthState::Failed(error.clone()));
            error
        })
    }

    /// For a log whose damaged segments have been replaced.
    pub(crate) fn clear_damage(&self) {
        let mut state = self.0.lock();
        if matches!(*state, HealthState::Damaged(_)) {
            *state = HealthState::Healthy;
        }
    }

    /// Returns the log's failure, if it has one.
    pub(crate) fn check(&self) -> Result<()> {
        match &*self.0.lock() {
            HealthState::Failed(error) => Err(error.clone()),
            HealthState::Healthy | HealthState::Damaged(_) => Ok(()),
        }
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.check().is_err()
    }

    /// Its failure or its damage.
    pub(crate) fn error(&self) -> Option<Error> {
        match &*self.0.lock() {
            HealthState::Failed(error) | HealthState::Damaged(error) => Some(error.clone()),
            HealthState::Healthy => None,
        }
    }
}
