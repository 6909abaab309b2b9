//! Consumers: reading a topic's queues with each key's messages in order.
//!
//! Every kind is one [`Consumer`] (`poll`) with a `cursor_set`, in which a child queue is read only
//! once its parents are finished. The kinds differ in where the queues come from (a fixed `scope`,
//! or the group of a `member`) and in who keeps the positions (the application, or a group).
//! `options` and `start` open a consumer, `listener` drives one from a thread, `asynchronous` from
//! futures, `transaction` commits its positions with writes, and `reset` applies a `seek` to a
//! group's stored offsets.

mod asynchronous;
mod cursor;
mod cursor_set;
mod lineage;
mod listener;
mod member;
mod options;
mod poll;
mod polled;
mod reset;
mod scope;
mod seek;
mod start;
mod transaction;
mod wakeup;

pub use asynchronous::AsyncConsumer;
pub use cursor::{QueueState, QueueStatus};
pub use listener::{Delivery, Listener, ListenerOptions, SubmitError};
pub use options::{AckMode, ConsumerOptions};
pub use poll::Consumer;
pub use polled::{Polled, PolledIter};
pub use reset::{QueueReset, ResetPlan};
pub use seek::Seek;
