//! Backups of a cluster, which are plain stores.
//!
//! ```text
//! live     copies every queue from its leader, up to one moment
//! stopped  takes what one node's directory has
//! ```
//!
//! Each makes a standalone copy of some replicas, which [`finish`] completes from the metadata.

mod live;
mod stopped;

use std::path::Path;

use lastword::{Store, TransactionId, TransactionOutcome};

use super::metadata::{State, TransactionTable};
use super::replication::catalog;
use super::{Result, adoption, groups};
pub use live::{Fetch, serve, stage};
pub use stopped::{Shortfall, copy_node};

/// Opens a store that only the backup uses.
fn open_scratch(dir: &Path) -> Result<Store> {
    let options = Store::options().max_open_files(64).config(|config| {
        config.compaction_threads(0).index_memory_bytes(4 << 20).unsynced_max_bytes(64 << 20)
    });
    Ok(options.open(dir)?)
}

/// What is known of a transaction that a copy of a queue has open.
enum Fate {
    /// It was open, or had not begun, when the state was taken.
    Undecided,
    Decided(TransactionOutcome),
    /// All its queues have had their markers, so the copy has missed one.
    Forgotten,
}

fn fate(table: &TransactionTable, id: TransactionId) -> Fate {
    match table.decided.get(&id) {
        Some(decision) => Fate::Decided(decision.outcome),
        None if table.open.contains_key(&id) || id.number > table.index => Fate::Undecided,
        None => Fate::Forgotten,
    }
}

fn end_transactions(copy: &Store, table: &TransactionTable) -> Result {
    for queue in adoption::queues(copy)? {
        for open in queue.open_transactions()? {
            let outcome = match fate(table, open.id) {
                Fate::Decided(outcome) => outcome,
                Fate::Undecided | Fate::Forgotten => TransactionOutcome::Aborted,
            };
            drop(queue.replica().end_transaction(0, open.id, outcome)?);
        }
    }
    Ok(copy.flush()?)
}

/// Gives a standalone copy the settings, users and groups of `state`, and ends its transactions.
fn finish(copy: &Store, state: &State) -> Result {
    end_transactions(copy, &state.transactions)?;
    catalog::apply_settings(copy, &state.topology)?;
    for (name, rows) in &state.topology.tables.value {
        catalog::apply_table(copy, name, rows)?;
    }
    groups::write_into(&state.groups, &state.topology, copy)
}
