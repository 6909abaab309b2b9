//! One queue as a replica. The host elects leaders, moves the bytes and says what is committed;
//! this keeps the replicas' logs and tables the same.
//!
//! [`role`] changes roles and the host's two bounds. A [`leader`] reads stored batches into a
//! shipment, which a [`follower`] appends after [`validate`] has checked it. A follower that has
//! diverged is cut back by [`truncate`], and one that is too far behind gets a fresh copy by
//! [`install`]. [`ingest`] adds whole segments for both.

mod follower;
mod ingest;
mod install;
mod leader;
mod role;
mod truncate;
mod validate;

pub(crate) use follower::append;
pub(crate) use install::SnapshotInstall;
pub(crate) use leader::fetch;
pub(crate) use role::ReplicaState;
pub use role::{EpochEnd, HostValue};
pub(crate) use truncate::truncate;
pub(crate) use validate::deletes_applied_for;
