//! Groups: their stored offsets, their members, and their administration.

mod api;
mod balance;
mod bare;
mod beginning;
mod describe;
mod expiry;
mod holds;
mod journal;
mod lost;
mod name;
mod registry;
mod reset;
mod team;

pub use api::{Group, GroupHold};
pub use bare::GroupOffset;
pub use describe::{GroupDescription, GroupInfo, GroupKind, GroupMember, GroupQueue};
pub(super) use journal::Receipt;
pub(crate) use registry::Registry;
pub(super) use registry::{Commit, Session};
pub use reset::{QueueReset, ResetPlan};
pub(super) use team::{Seat, Slot, Team};
