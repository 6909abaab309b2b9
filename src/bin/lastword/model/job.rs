//! The progress and results of long work.

use std::ops::ControlFlow;

use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

pub use crate::output::progress::Progress;

/// The headers of a backup that give the size of its files, and its number of topics.
pub const BACKUP_BYTES_HEADER: &str = "lastword-backup-bytes";
pub const BACKUP_TOPICS_HEADER: &str = "lastword-backup-topics";

/// Is told how far the work has come, and may stop it.
pub type OnProgress<'a> = &'a mut dyn FnMut(Progress) -> ControlFlow<()>;

/// Any number of `progress` lines are followed by one `result`.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum JobLine<T> {
    Progress(Progress),
    Result(T),
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Compacted {
    /// In a cluster, this and the next are sums over all replicas.
    pub messages_removed: u64,
    pub bytes_freed: u64,
    /// What the topic holds afterwards.
    pub messages: u64,
    pub bytes: u64,
    /// The queues in which garbage had to stay.
    pub held_back: Vec<HeldBack>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct HeldBack {
    pub queue: u32,
    pub why: String,
}

#[derive(Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct VerifyParams {
    /// The topic to check. The default is the whole store.
    pub topic: Option<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Verified {
    pub queues: u64,
    pub segments: u64,
    pub messages: u64,
    pub bytes: u64,
    /// Each damaged file with its offsets. If there is none, the store is sound.
    pub damage: Vec<String>,
    /// The derived files that are unusable, and will be rebuilt.
    pub rebuildable: Vec<String>,
}
