//! The key index in the order of the keys, for ranges and for a key's history.
//!
//! It is not an index of its own, but a second part of each memtable and run: [`sorted_keys`] in
//! memory, and a [`tree`] on disk. A [`cursor`] goes through one of those, or through the log where
//! neither covers it, and takes [`entries`] a block at a time. A [`merge`] of cursors gives a
//! [`range`]'s rows, a key's [`revisions`], the estimate of garbage under history, and new trees.
//! Runs that hold keys are subject to [`erasure`].

mod cursor;
mod entries;
pub(super) mod erasure;
mod key_range;
mod merge;
mod range;
mod revisions;
mod sorted_keys;
pub(super) mod tree;
mod tree_writer;
pub(super) mod write;

pub(crate) use key_range::{Direction, KeyRange};
pub(crate) use range::{RangeRows, Tables, is_ordered};
pub(crate) use revisions::{KeyRevisions, estimate_kept};
pub(super) use sorted_keys::SortedKeys;
pub(super) use tree_writer::TreesWriter;

use crate::config::TopicConfig;
use crate::format::key_tree::Revisions;

/// Which messages a topic's settings ask to have in key order.
pub(super) fn wanted(config: &TopicConfig) -> Option<Revisions> {
    match config.keeps_history() {
        true => Some(Revisions::All),
        false => config.index_ordered.then_some(Revisions::Latest),
    }
}
