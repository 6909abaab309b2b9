//! Warnings on standard error, at a rate that a client cannot turn into a flood.

use std::fmt::Display;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::output::tell;

const WINDOW: Duration = Duration::from_secs(10);
const LINES_PER_WINDOW: usize = 20;
const MAX_CHARACTERS: usize = 600;

/// When the current window began, and the lines written in it.
static RECENT: Mutex<(Option<Instant>, Vec<String>)> = Mutex::new((None, Vec::new()));

/// Many of Kafka's responses carry only a code, so this is where an operator finds the reason.
pub fn warn(text: impl Display) {
    // The text may quote a client, which must not be able to steer the terminal.
    let harmless = |character: char| if character.is_control() { ' ' } else { character };
    let line: String = text.to_string().chars().take(MAX_CHARACTERS).map(harmless).collect();

    let mut recent = RECENT.lock();
    if recent.0.is_none_or(|began| began.elapsed() >= WINDOW) {
        *recent = (Some(Instant::now()), Vec::new());
    }
    if recent.1.len() < LINES_PER_WINDOW && !recent.1.contains(&line) {
        recent.1.push(line.clone());
        drop(recent);
        tell(format_args!("warning: {line}"));
    }
}
