//! Warnings that clients can cause, at a limited rate so that they cannot flood the log.

use std::fmt::Display;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

const WINDOW: Duration = Duration::from_secs(10);
const LINES_PER_WINDOW: usize = 20;
const MAX_CHARACTERS: usize = 600;

/// The lines of the current window, which began with the first of them, and their times.
static RECENT: Mutex<Vec<(Instant, String)>> = Mutex::new(Vec::new());

/// Many of Kafka's responses carry only a code, so this is where an operator finds the reason.
pub fn warn(text: impl Display) {
    // The text may quote a client, which must not be able to send escape codes to the terminal.
    let printable = |character: char| if character.is_control() { ' ' } else { character };
    let line: String = text.to_string().chars().take(MAX_CHARACTERS).map(printable).collect();

    let mut recent = RECENT.lock();
    if recent.first().is_some_and(|(time, _)| time.elapsed() >= WINDOW) {
        recent.clear();
    }
    if recent.len() < LINES_PER_WINDOW && recent.iter().all(|(_, other)| *other != line) {
        recent.push((Instant::now(), line.clone()));
        drop(recent);
        tracing::warn!("{line}");
    }
}
