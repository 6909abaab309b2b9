//! What the next coordinator needs of a classic group.

use std::time::Instant;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{ClassicGroup, Member, Profile, State};

#[derive(Serialize, Deserialize)]
pub struct StoredGroup {
    is_stable: bool,
    generation: i32,
    protocol_type: String,
    protocol: String,
    leader: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct StoredMember {
    profile: Profile,
    assignment: Bytes,
}

impl ClassicGroup {
    pub fn stored(&self) -> StoredGroup {
        StoredGroup {
            is_stable: self.state == State::Stable,
            generation: self.generation,
            protocol_type: self.protocol_type.clone(),
            protocol: self.protocol.clone(),
            leader: self.members.first().map(|leader| leader.id.clone()),
        }
    }

    pub fn stored_member(&self, id: &str) -> Option<StoredMember> {
        let member = self.members.iter().find(|member| member.id == id)?;
        Some(StoredMember {
            profile: member.profile.clone(),
            assignment: member.assignment.clone(),
        })
    }

    /// A stable group goes on in its generation, and a rebalance begins again.
    pub fn restore(
        now: Instant,
        stored: StoredGroup,
        members: Vec<(String, StoredMember)>,
    ) -> Self {
        let StoredGroup { is_stable, generation, protocol_type, protocol, leader } = stored;
        let member = |(_, StoredMember { profile, assignment })| Member {
            assignment,
            ..Member::new(now, profile, None)
        };
        let mut members = Vec::from_iter(members.into_iter().map(member));
        members.sort_by_key(|member| Some(&member.id) != leader.as_ref());
        let mut group = Self { generation, protocol_type, protocol, members, ..Self::default() };
        if is_stable {
            group.state = State::Stable;
        } else {
            group.rebalance(now);
        }
        group
    }
}
