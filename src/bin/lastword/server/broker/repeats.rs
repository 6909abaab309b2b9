//! What a request names more than once.

use std::collections::HashSet;
use std::hash::Hash;

use crate::server::wire::code::{Code, Refusal};

/// Kafka does neither of two changes to one thing, since their order means nothing.
pub struct Repeats<T>(HashSet<T>);

impl<T: Clone + Eq + Hash> Repeats<T> {
    pub fn among(named: impl IntoIterator<Item = T>) -> Self {
        let mut seen = HashSet::new();
        Self(named.into_iter().filter(|item| !seen.insert(item.clone())).collect())
    }

    pub fn check(&self, item: &T, what: &str) -> Result<(), Refusal> {
        if self.0.contains(item) {
            return Err(Code::INVALID_REQUEST.because(format_args!("it names {what} twice")));
        }
        Ok(())
    }
}
