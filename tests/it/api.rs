//! What the public types promise beyond their methods. It can never be taken back, and a private
//! field could change it unnoticed. These are checked as the tests compile.

use std::fmt::Debug;

use lastword::*;

const fn crosses_threads<T: Send + Sync + Debug>() {}
const fn is_shared<T: Clone + Send + Sync + Debug>() {}
const fn is_a_value<T: Copy + PartialEq + Send + Sync + Debug>() {}
const fn is_an_error<T: std::error::Error + Send + Sync + 'static>() {}
const fn can_be_spawned<T: Future + Unpin + Send + 'static>() {}

macro_rules! each {
    ($check:ident: $($type:ty),+) => { const _: () = { $($check::<$type>();)+ }; };
}

each!(is_shared: Store, Topic, Queue, Replica, Group, Snapshot, Pending, sim::SimDisk, sim::SimClock);
each!(is_shared: OpenOptions, ConsumerOptions, WatchOptions, ReadOptions, AppendOptions, sim::Fault);
each!(is_shared: NewMessage, Message, MessageRef, Messages, MessagesIter, Polled, PolledIter, Headers);
each!(is_shared: Checkpoint, WatchToken, Shipment, TableEvent, Error, QueueStats, GroupDescription);
each!(is_shared: QueueCounters, VerifyReport, RepairReport, BackupReport, CompactionReport);
each!(crosses_threads: Consumer, Listener, Delivery, Watch, TableView, Scan, SegmentFile);
each!(crosses_threads: Install, GroupHold, HostedGroup, ResetPlan, Waiting, SortedScan, History);
each!(crosses_threads: AsyncConsumer, AsyncWatch, Transaction, StagedBackup);
each!(is_a_value: StoreConfig, TopicConfig, TopicId, Position, Appended, Offsets, Seek, Condition);
each!(is_a_value: Progress);
each!(is_shared: Selection);
each!(is_a_value: RemovalReason, Isolation, ProducerEpoch, TransactionId, TransactionOutcome);
each!(is_shared: TransactionalProducer, ProducerDescription, OpenTransaction, QueueProducer);
each!(is_an_error: Error, SubmitError);
each!(can_be_spawned: Waiting);
