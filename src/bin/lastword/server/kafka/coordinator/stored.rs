//! The encoding in which a cluster keeps a group for its next coordinator.
//!
//! Deadlines are left out, so every session starts anew there. What cannot be decoded costs only a
//! rebalance. So a release that changes any of these types must give the variants new places.

use std::time::Instant;

use bytes::Bytes;
use lastword::HostedMember;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::classic::{self, ClassicGroup};
use super::consumer::{self, ConsumerGroup, Timing};
use super::group::Group;
use crate::server::service::ProtocolGroup;

#[derive(Serialize, Deserialize)]
enum StoredGroup {
    Classic(classic::StoredGroup),
    Consumer(consumer::StoredGroup),
}

fn encode(value: Option<impl Serialize>) -> Bytes {
    value.and_then(|value| postcard::to_stdvec(&value).ok()).unwrap_or_default().into()
}

fn decode_all<T: DeserializeOwned>(members: &[(String, Bytes)]) -> Option<Vec<(String, T)>> {
    members.iter().map(|(id, it)| Some((id.clone(), postcard::from_bytes(it).ok()?))).collect()
}

impl ProtocolGroup for Group {
    fn registration(&self, id: &str) -> Option<HostedMember> {
        match self {
            Self::Classic(group) => group.registration(id),
            Self::Consumer(group) => group.registration(id),
        }
    }

    fn state(&self) -> Bytes {
        encode(Some(match self {
            Self::Classic(group) => StoredGroup::Classic(group.stored()),
            Self::Consumer(group) => StoredGroup::Consumer(group.stored()),
        }))
    }

    fn member_state(&self, id: &str) -> Bytes {
        match self {
            Self::Classic(group) => encode(group.stored_member(id)),
            Self::Consumer(group) => encode(group.stored_member(id)),
        }
    }
}

impl Group {
    pub fn restore(
        now: Instant,
        timing: Timing,
        state: &[u8],
        members: &[(String, Bytes)],
    ) -> Option<Self> {
        Some(match postcard::from_bytes(state).ok()? {
            StoredGroup::Classic(group) => {
                Self::Classic(ClassicGroup::restore(now, group, decode_all(members)?))
            }
            StoredGroup::Consumer(group) => {
                Self::Consumer(ConsumerGroup::restore(now, timing, group, decode_all(members)?)?)
            }
        })
    }
}
