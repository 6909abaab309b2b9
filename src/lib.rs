//! A log-compacted topic storage engine: one log that is both an ordered queue and a key-value
//! table.
//!
//! Messages go into segmented append-only files. A background compactor keeps the latest value of
//! each key without changing any offset, and a read at a missing offset starts at the next
//! survivor.
//!
//! ```
//! use lastword::{ReadOptions, Store, TopicConfig};
//!
//! # let dir = tempfile::tempdir()?;
//! let store = Store::open(dir.path())?;
//! let prices = store.create_topic("prices", TopicConfig::default().queues(8))?;
//!
//! let first = prices.put("AAPL", "190.1")?;
//! let second = prices.put("AAPL", "191.4")?;
//! prices.compact()?; // The background compactor does this unasked.
//!
//! let read = prices.queue(first.queue)?.read(first.offset, ReadOptions::default())?;
//! assert_eq!(read.get(0).map(|message| message.offset()), Some(second.offset));
//! assert_eq!(prices.get("AAPL")?.and_then(|message| message.value_bytes()), Some("191.4".into()));
//! store.close()?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! # Where to start
//!
//! A [`Store`] has [`Topic`]s, which have [`Queue`]s. These handles clone cheaply and cross
//! threads.
//!
//! | To | See |
//! | --- | --- |
//! | Open a store, and choose settings | [`OpenOptions`], [`StoreConfig`], [`TopicConfig`] |
//! | Write | [`Topic::put`], [`NewMessage`], [`Condition`], [`Topic::append_newer`], [`Queue::submit`] |
//! | Write atomically across queues | [`Transaction`], [`Consumer::commit_transaction`], [`TransactionalProducer`] |
//! | Read the log | [`Queue::read`], [`Queue::read_from`], [`Checkpoint`] |
//! | Read the table | [`Topic::get`], [`Snapshot`], [`SortedScan`], [`Watch`], [`TableView`] |
//! | Read its past | [`Topic::history`], [`Topic::get_as_of`] |
//! | Await | [`Topic::append_async`], [`AsyncConsumer`], [`AsyncWatch`], [`Waiting`] |
//! | Consume, alone or in a group | [`Consumer`], [`ConsumerOptions`], [`Group`], [`Listener`] |
//! | Replicate | [`Replica`], [`AppendOptions`] |
//! | Look inside | [`Topic::stats`], [`Topic::lineage`], [`SegmentFile`] |
//! | Look after the files | [`Store::backup`], [`OpenOptions::verify`], [`OpenOptions::repair`] |
//!
//! # Conventions
//!
//! - There is one [`Error`], whose [kind](ErrorKind) says what to do next.
//! - Any call that returns a [`Result`] may block on the file system. Polling a future never does.
//!   Futures need no runtime, and are safe to drop.
//! - A moment is an `i64` of milliseconds since 1970. An *end* is the offset after the last.
//! - The engine logs through `tracing`.
//!
//! # Features
//!
//! | Feature | Default | Adds |
//! | --- | --- | --- |
//! | `cli` | Yes | The `lastword` binary, and nothing to the library. It turns `zstd` and `serde` on. |
//! | `zstd` | Yes | [`Compression::Zstd`], which builds C code |
//! | `sim` | No | The module `sim`: a simulated disk and clock, for a host's own tests |
//! | `serde` | Yes | `Serialize` and `Deserialize` for what a host sends between its nodes, such as [`Error`], [`Message`], [`OwnedMessage`] and [`TopicConfig`] |

/// The hidden lines that give a documentation example its `store`, `topic` or `queue`.
macro_rules! example_setup {
    (store) => {
        "# use lastword::*; let dir = tempfile::tempdir()?; let store = Store::open(dir.path())?;"
    };
    (topic) => {
        concat!(
            example_setup!(store),
            "\n# let topic = store.create_topic(\"prices\", TopicConfig::default())?;"
        )
    };
    (queue) => {
        concat!(example_setup!(topic), "\n# let queue = topic.queue(0)?;")
    };
}

// DESIGN.md shows these as layers, each of which imports only those below it.
mod admin;
mod api;
mod clock;
mod compaction;
mod config;
mod consumer;
mod debug;
mod disk;
mod error;
mod format;
mod fs;
#[cfg(fuzzing)]
pub mod fuzzing;
mod group;
mod index;
mod journal;
mod log;
mod message;
mod queue;
mod replication;
mod runtime;
mod segment;
#[cfg(feature = "serde")]
mod serialization;
#[cfg(feature = "sim")]
pub mod sim;
mod store;
mod sync;
mod table;
mod time;
mod topic;
mod transaction;

pub use bytes::Bytes;

pub use admin::{
    BackupReport, BatchInfo, ManifestRepair, Progress, QueueRepair, RepairMode, RepairReport,
    SegmentFile, StagedBackup, StagingDir, VerifyReport,
};
pub use api::{
    Destination, Group, GroupHold, History, HostTable, HostedGroup, Install, Queue, Replica, Scan,
    Selection, Snapshot, SortedScan, Store, Topic, Transaction, TransactionalProducer,
};
pub use compaction::{CompactionProgress, CompactionReport, TombstoneHold, TombstoneHolds};
pub use config::{
    CleanupPolicy, Compression, Durability, GroupNames, Properties, Routing, StoreConfig,
    TopicConfig, TopicId, parse_duration, parse_size,
};
pub use consumer::{
    AckMode, AsyncConsumer, Consumer, ConsumerOptions, Delivery, Listener, ListenerOptions, Polled,
    PolledIter, QueueReset, QueueState, QueueStatus, ResetPlan, Seek, SubmitError,
};
pub use error::{Conflict, Damage, Error, ErrorKind, Outcome, Result};
pub use format::batch::ProducerSequence;
pub use format::record::{Header, Headers};
pub use format::shipment::Shipment;
pub use format::transaction::{ProducerEpoch, TransactionId, TransactionOutcome};
pub use fs::Reads;
pub use group::{
    DeleteWatermarks, GroupDescription, GroupInfo, GroupKind, GroupMember, GroupOffset,
    GroupOrigin, GroupPlace, GroupQueue, GroupRecord, HostedMember, balance_queues,
};
pub use log::{
    AppendOptions, Checkpoint, CutTail, Isolation, Messages, MessagesIter, Offsets,
    OpenTransaction, Pending, Position, QueueProducer, ReadOptions, Recovery, Role, Waiting,
};
pub use message::{Condition, Message, MessageRef, NewMessage, OwnedMessage};
pub use replication::{EpochEnd, HostValue};
pub use store::{CompactionStart, OpenMode, OpenOptions, StoreCounters};
pub use table::{
    AsyncWatch, RemovalReason, TableEvent, TableView, Watch, WatchOptions, WatchToken,
};
pub use topic::{
    Appended, AsOf, CompactionState, Overdue, Page, QueueCounters, QueueLineage, QueueStats,
    SegmentStats,
};
pub use transaction::{ProducerDescription, TransactionState};

/// Compiles the manual's examples, and runs those that have a `main`.
#[cfg(doctest)]
mod manual {
    #[doc = include_str!("../README.md")]
    struct Readme;

    #[doc = include_str!("../docs/table.md")]
    struct Table;

    #[doc = include_str!("../docs/consumers.md")]
    struct Consumers;

    #[doc = include_str!("../docs/transactions.md")]
    struct Transactions;

    #[doc = include_str!("../docs/embedding.md")]
    struct Embedding;
}
