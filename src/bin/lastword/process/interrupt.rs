//! Catches Ctrl-C and SIGTERM, for commands that must finish something before they exit, and SIGHUP.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;

use crate::process::failure::{Failure, Result};

/// The longest that a command blocks between two checks for an interrupt.
pub const POLL: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub struct Interrupt(Arc<AtomicBool>);

impl Interrupt {
    /// From now on a first signal only asks the command to stop; a second one ends the process.
    pub fn catch() -> Result<Self> {
        let requested = Arc::new(AtomicBool::new(false));
        for signal in [SIGINT, SIGTERM] {
            // Handlers run in this order, so the first sees the flag as an earlier signal left it.
            flag::register_conditional_default(signal, Arc::clone(&requested))
                .and_then(|_| flag::register(signal, Arc::clone(&requested)))
                .map_err(cannot_catch)?;
        }
        Ok(Self(requested))
    }

    pub fn requested(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }

    /// Fails once a stop was requested, for work that is incomplete if it stops early.
    pub fn check(&self) -> Result {
        if self.requested() { Err(Failure::other("interrupted")) } else { Ok(()) }
    }

    /// Gives work that a signal has stopped the same message, wherever it ran.
    pub fn explain(&self, failure: Failure) -> Failure {
        let is_stopped = failure.kind() == Some(lastword::ErrorKind::Interrupted);
        self.check().err().filter(|_| is_stopped).unwrap_or(failure)
    }
}

/// SIGHUP, which asks a server to read its files again.
pub struct Hangup(Arc<AtomicBool>);

impl Hangup {
    pub fn catch() -> Result<Self> {
        let received = Arc::new(AtomicBool::new(false));
        #[cfg(unix)]
        flag::register(signal_hook::consts::SIGHUP, Arc::clone(&received)).map_err(cannot_catch)?;
        Ok(Self(received))
    }

    /// Whether one has come since the last call.
    pub fn take(&self) -> bool {
        self.0.swap(false, Ordering::Relaxed)
    }
}

fn cannot_catch(error: std::io::Error) -> Failure {
    Failure::other(format!("cannot catch signals: {error}"))
}
