//! Runs calls into the store on the threads that may block.

use tokio::runtime::Handle;
use tokio::task::{JoinError, spawn_blocking};

pub async fn run<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match spawn_blocking(work).await.map_err(JoinError::try_into_panic) {
        Ok(value) => value,
        // A panic ends the task of the connection that caused it, and no other.
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        // The runtime is shutting down, and is about to drop this task as well.
        Err(Err(_)) => std::future::pending().await,
    }
}

/// A value whose calls may block, and so may its drop. It holds no thread between calls.
pub struct Offloaded<T: Send + 'static>(Option<T>);

const LENT: &str = "a call that is cancelled takes its caller with it";

impl<T: Send + 'static> Offloaded<T> {
    pub fn new(value: T) -> Self {
        Self(Some(value))
    }

    /// For calls that do not block.
    pub fn get(&mut self) -> &mut T {
        self.0.as_mut().expect(LENT)
    }

    pub async fn with<R: Send + 'static>(
        &mut self,
        call: impl FnOnce(&mut T) -> R + Send + 'static,
    ) -> R {
        let mut lent = Self(self.0.take());
        let (result, returned) = run(move || (call(lent.get()), lent)).await;
        *self = returned;
        result
    }
}

impl<T: Send + 'static> Drop for Offloaded<T> {
    fn drop(&mut self) {
        if let Some(value) = self.0.take()
            && let Ok(runtime) = Handle::try_current()
        {
            runtime.spawn_blocking(|| drop(value));
        }
    }
}
