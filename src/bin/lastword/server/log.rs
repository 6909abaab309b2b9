//! The lines that requests can cause, at a limited rate so that clients cannot flood the log.

use std::fmt::Display;
use std::time::{Duration, Instant};

use lastword::ErrorKind;
use parking_lot::Mutex;

const WINDOW: Duration = Duration::from_secs(10);
const LINES_PER_WINDOW: usize = 20;
const MAX_CHARACTERS: usize = 600;

/// Each kind has its own limit, so that no client's mistakes can hide a fault or a guessed password.
static WARNINGS: RateLimit = RateLimit::new();
static FAILED_LOGINS: RateLimit = RateLimit::new();
static ERRORS: RateLimit = RateLimit::new();

/// Many of Kafka's responses carry only a code, so this is where an operator finds the reason.
pub fn warn(text: impl Display) {
    WARNINGS.admit(text, Instant::now()).inspect(|line| tracing::warn!("{line}"));
}

pub fn failed_login(text: impl Display) {
    FAILED_LOGINS.admit(text, Instant::now()).inspect(|line| tracing::warn!("{line}"));
}

/// For what no client is to blame for.
pub fn error(text: impl Display) {
    ERRORS.admit(text, Instant::now()).inspect(|line| tracing::error!("{line}"));
}

/// Logs why a request has failed, at the level that its kind calls for.
pub fn failure(kind: ErrorKind, text: impl Display) {
    if is_fault(kind) { error(text) } else { warn(text) }
}

/// Whether an error of this kind lies with the store or the machine, and not with a request.
pub fn is_fault(kind: ErrorKind) -> bool {
    use ErrorKind::*;
    matches!(kind, Damaged | DiskFull | Io | Panicked | QueueFailed | Unsupported)
}

/// The lines of the current window, which began with the first of them, and their times.
struct RateLimit(Mutex<Vec<(Instant, String)>>);

impl RateLimit {
    const fn new() -> Self {
        Self(Mutex::new(Vec::new()))
    }

    /// The line to log, unless the window is full or already has it.
    fn admit(&self, text: impl Display, now: Instant) -> Option<String> {
        let line: String = text.to_string().chars().take(MAX_CHARACTERS).collect();
        let mut recent = self.0.lock();
        if recent.first().is_some_and(|(time, _)| now.duration_since(*time) >= WINDOW) {
            recent.clear();
        }
        let is_new = recent.iter().all(|(_, other)| *other != line);
        (is_new && recent.len() < LINES_PER_WINDOW).then(|| {
            recent.push((now, line.clone()));
            line
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_window_takes_each_line_once_and_only_so_many() {
        let (limit, start) = (RateLimit::new(), Instant::now());
        let admitted = |now| (0..100).filter_map(|n| limit.admit(n / 2, now)).collect::<Vec<_>>();
        let first = Vec::from_iter((0..LINES_PER_WINDOW).map(|n| n.to_string()));
        assert_eq!(admitted(start), first);
        assert_eq!(admitted(start + WINDOW / 2), [""; 0]);
        assert_eq!(admitted(start + WINDOW), first);
    }
}
