//! Warnings that would otherwise be repeated at every retry.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

const QUIET: Duration = Duration::from_secs(30);
const MOST: usize = 64;

#[derive(Default)]
pub struct Notices(Mutex<BTreeMap<String, Instant>>);

impl Notices {
    /// Logs it, unless it or too many others were logged lately.
    pub fn warn(&self, text: impl Display) {
        let (mut recent, text, now) = (self.0.lock(), text.to_string(), Instant::now());
        recent.retain(|_, until| *until > now);
        if recent.len() < MOST && !recent.contains_key(&text) {
            tracing::warn!("{text}");
            recent.insert(text, now + QUIET);
        }
    }
}
