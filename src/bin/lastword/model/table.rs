//! The parameters of reads and writes. One that is unknown is an error, never ignored.

use std::num::NonZeroUsize;

use serde::{Deserialize, Serialize};
use utoipa::IntoParams;

use super::{Binary, ETag, Moment, Ttl};

/// For a read that has no other parameter.
#[derive(Clone, Copy, Default, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct StaleParams {
    /// In a cluster, take what a replica has, which may be out of date but needs no majority.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub stale: bool,
}

#[derive(Clone, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct LookupParams {
    #[param(value_type = String)]
    pub key: Binary,
    /// The key's queue, under manual routing.
    pub queue: Option<u32>,
    /// The value as of this time of append: a time, a date, milliseconds since 1970, or an age.
    #[param(inline)]
    pub at: Option<Moment>,
    /// In a cluster, take what a replica has, which may be out of date but needs no majority.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub stale: bool,
}

#[derive(Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct HistoryParams {
    #[param(value_type = String)]
    pub key: Binary,
    /// The key's queue, under manual routing.
    pub queue: Option<u32>,
    /// At most this many messages.
    #[param(value_type = Option<u64>, minimum = 1)]
    pub limit: Option<NonZeroUsize>,
    /// In a cluster, take what a replica has, which may be out of date but needs no majority.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub stale: bool,
}

#[derive(Default, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct RangeParams {
    /// Only keys that start with this.
    #[param(value_type = Option<String>)]
    pub prefix: Option<Binary>,
    /// Only keys above this one. For the next page, give the last key.
    #[param(value_type = Option<String>)]
    pub after: Option<Binary>,
    /// Only keys below this one.
    #[param(value_type = Option<String>)]
    pub before: Option<Binary>,
    /// At most this many rows.
    pub limit: Option<usize>,
    /// From the highest key to the lowest. The next page is then `before` the last key.
    #[serde(default)]
    pub reverse: bool,
    /// In no order, which is faster for a whole table. It goes only with `prefix`.
    #[serde(default)]
    pub unsorted: bool,
    /// In a cluster, take what a replica has, which may be out of date but needs no majority.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub stale: bool,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct PageParams {
    /// The queue, unless the topic has only one.
    pub queue: Option<u32>,
    /// Start at this offset, or at the next survivor. The default is the queue's start.
    pub offset: Option<u64>,
    /// In place of `offset`: give the last messages below this offset, still oldest first.
    pub before: Option<u64>,
    /// At most this many messages. The default is 100.
    #[param(value_type = Option<u64>, minimum = 1)]
    pub limit: Option<NonZeroUsize>,
    /// In a cluster, take what a replica has, which may be out of date but needs no majority.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub stale: bool,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct AppendParams {
    /// The queue, which manual routing needs unless the topic has only one.
    pub queue: Option<u32>,
    /// Skip each message whose timestamp is not above that of its key's latest message.
    #[serde(default)]
    pub if_newer: bool,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct PutParams {
    /// Under manual routing, the queue. The default is the one that holds the key, else murmur2's.
    pub queue: Option<u32>,
    /// Delete the key after this long, such as `30s` or `7d`. A bare number is milliseconds.
    #[param(inline)]
    pub ttl: Option<Ttl>,
    /// The message's tag.
    pub tag: Option<String>,
}

/// The headers `If-Match` and `If-None-Match`.
#[derive(Default)]
pub struct Precondition {
    pub if_match: Option<ETags>,
    pub if_none_match: Option<ETags>,
}

pub enum ETags {
    Any,
    /// Those that this server cannot have given are left out, since they match nothing.
    OneOf(Vec<ETag>),
}

impl ETags {
    pub fn contains(&self, current: Option<ETag>) -> bool {
        current.is_some_and(|current| match self {
            Self::Any => true,
            Self::OneOf(all) => all.contains(&current),
        })
    }
}

impl Precondition {
    pub fn is_given(&self) -> bool {
        self.if_match.is_some() || self.if_none_match.is_some()
    }

    /// A `tombstone` is no value, but `If-Match` may name it.
    pub fn holds(&self, current: Option<ETag>, tombstone: Option<ETag>) -> bool {
        let matches = |etags: &ETags| match etags {
            ETags::Any => current.is_some(),
            ETags::OneOf(_) => etags.contains(current.or(tombstone)),
        };
        self.if_match.as_ref().is_none_or(matches)
            && self.if_none_match.as_ref().is_none_or(|it| !it.contains(current))
    }
}
