//! Consumer groups: their committed offsets, their members, and the tombstones that they need.
//!
//! The [`GroupRegistry`] keeps all groups behind one lock, and lends one out as a [`LockedGroup`].
//! A group has a durable half, its records in the `offset_store`, and an in-memory half, an
//! [`Assignment`] of queues to members for each topic that it reads, or else the members that are
//! `hosted` by another protocol. `topic_offsets`, `bare` and `lost` interpret the records; `expiry`
//! removes them; `holds` answers the compactor; `undecided` has those that wait for their
//! transactions; `record` shows them to a host that keeps its groups elsewhere.

mod admin;
mod assignment;
mod balance;
mod bare;
mod describe;
mod expiry;
mod holds;
mod hosted;
mod key_ranges;
mod locked;
mod lost;
mod name;
mod offset_store;
pub(crate) mod position;
mod record;
mod registry;
mod topic_offsets;
mod undecided;

pub(crate) use assignment::{Assignment, MemberSession, QueueAssignment};
pub use balance::balance_queues;
pub(crate) use bare::BareCommit;
pub use bare::GroupOffset;
pub use describe::{GroupDescription, GroupInfo, GroupKind, GroupMember, GroupQueue};
pub use hosted::HostedMember;
pub(crate) use hosted::HostedMembers;
pub(crate) use key_ranges::QueueShare;
pub(crate) use locked::{LockedGroup, PositionCommit, group_error};
pub(crate) use name::check_name;
pub use record::{DeleteWatermarks, GroupOrigin, GroupPlace, GroupRecord};
pub(crate) use registry::GroupRegistry;
pub(crate) use topic_offsets::TopicOffsets;
