//! The parameters of a consumer, and the lines between its messages.

use std::fmt::{self, Display};
use std::str::FromStr;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use lastword::Checkpoint;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::{Moment, Place, scalar::textual};

#[derive(Clone, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct ConsumeParams {
    /// Only this queue.
    pub queue: Option<u32>,
    /// Where to start: `earliest`, `latest`, or an offset of one queue.
    #[param(inline)]
    pub from: Option<Place>,
    /// In place of `from`, start at this timestamp: a time, a date, milliseconds, or an age.
    #[param(inline)]
    pub since: Option<Moment>,
    /// Stop after this many messages.
    pub max: Option<usize>,
    /// Only messages with this tag.
    pub tag: Option<String>,
    /// Do not stop at the end, but wait for new messages.
    #[serde(default)]
    pub follow: bool,
    /// Send a `checkpoint` line after each batch of messages.
    #[serde(default)]
    pub checkpoints: bool,
    /// Resume from the checkpoint of such a line.
    #[param(inline)]
    pub checkpoint: Option<CheckpointText>,
    /// Join this group, by POST only. A `commit` line follows each batch, and must be answered.
    pub group: Option<String>,
    /// In a cluster, take what a replica has, which may be out of date but needs no majority.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub stale: bool,
}

#[derive(Clone)]
pub struct CheckpointText(pub Checkpoint);
textual!(CheckpointText, "TFdjcAEAAAAAAAAAFQAAAKZt9CEo4UfokYPLspijzNcBAAAFAMwQMak");

impl FromStr for CheckpointText {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let bytes = BASE64_URL_SAFE_NO_PAD
            .decode(text)
            .map_err(|error| format!("bad checkpoint: {error}"))?;
        Checkpoint::from_bytes(&bytes).map(Self).map_err(|error| error.to_string())
    }
}

impl Display for CheckpointText {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&BASE64_URL_SAFE_NO_PAD.encode(self.0.to_bytes()))
    }
}

/// The line that ends a batch of messages.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum BatchEnd {
    /// Where to resume once the messages so far are handled.
    Checkpoint(CheckpointText),
    /// What to commit once they are handled. No more come until then.
    Commit { consumer: String, batch: u64 },
}

#[derive(Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct CommitParams {
    /// The number in the last `commit` line.
    pub batch: u64,
}
