//! When background work runs, and how fast.
//!
//! Whatever changes a queue tells that queue's [`QueueJobs`], which puts jobs on the store's
//! [`Scheduler`]. The store's workers take them when they are due. Long jobs call the [`Throttle`]
//! as they go, and slow system calls that nobody waits for go to the [`IoWorker`]. What an async
//! host asks for runs in the [`BlockingPool`].

mod blocking_pool;
mod io_worker;
mod offloaded;
mod queue_jobs;
mod scheduler;
mod throttle;

pub(crate) use blocking_pool::{BlockingPool, CallSequence, Runner};
pub(crate) use io_worker::IoWorker;
pub(crate) use offloaded::{Offloaded, any_event};
pub(crate) use queue_jobs::{QueueJobs, Task};
pub(crate) use scheduler::{JobKind, NEVER, Scheduler, Subject};
pub(crate) use throttle::{Throttle, ThrottleFn};
