//! Consumers: who reads which queues, in what order, and where their places are kept.
//!
//! Every kind is one [`Consumer`]: a set of cursors, of which a child's is read only once its
//! parents' are finished. The kinds differ in where the set comes from (a fixed scope, or a
//! group's team) and in where positions go (the application, the group's memory, or its journal).

mod api;
mod bell;
mod cursor;
mod cursors;
mod listener;
mod member;
mod options;
mod polled;
mod reset;
mod scope;
mod seek;
mod tree;

pub use api::Consumer;
pub use cursor::{QueueState, QueueStatus};
pub use listener::{Delivery, Listener, ListenerOptions, SubmitError};
pub use options::{AckMode, ConsumerOptions};
pub use polled::{Polled, PolledIter};
pub use reset::{QueueReset, ResetPlan};
pub use seek::Seek;
