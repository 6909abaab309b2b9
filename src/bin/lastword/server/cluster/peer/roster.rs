//! What a node knows of other members: where they are, and whether it may talk to them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::super::{MemberId, NodeId};
use super::{Departure, Introduction, Refusal};

/// Bounds what peers that never become members can leave here.
const MOST_HEARD: usize = 1024;

/// The latest that a member was seen to have written to its directory.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Seen {
    run: u64,
    generation: u64,
}

#[derive(Default)]
pub struct Roster {
    /// From `--peers`.
    pub configured: BTreeMap<NodeId, String>,
    /// From the membership.
    pub addresses: BTreeMap<MemberId, String>,
    /// From hellos, so that a member which has moved can be reached before the membership says so.
    heard: BTreeMap<MemberId, String>,
    pub seen: BTreeMap<MemberId, Seen>,
    departed: BTreeMap<MemberId, Departure>,
}

impl Roster {
    /// The addresses to try, the likeliest first.
    pub fn candidates(&self, member: MemberId) -> Vec<String> {
        let all = [
            self.heard.get(&member),
            self.addresses.get(&member),
            self.configured.get(&member.node),
        ];
        let mut candidates = Vec::new();
        for address in all.into_iter().flatten() {
            if !candidates.contains(address) {
                candidates.push(address.clone());
            }
        }
        candidates
    }

    pub fn depart(&mut self, member: MemberId, departure: Departure) {
        self.departed.insert(member, departure);
        self.addresses.remove(&member);
        self.heard.remove(&member);
        self.seen.remove(&member);
    }

    pub fn check_present(&self, member: MemberId) -> Result<(), Refusal> {
        match self.departed.get(&member) {
            Some(Departure::Removed) => Err(Refusal::Removed(member)),
            Some(Departure::Replaced) => Err(Refusal::Replaced(member)),
            None => Ok(()),
        }
    }

    pub fn check(&self, peer: &Introduction) -> Result<(), Refusal> {
        self.check_present(peer.member)?;
        match self.seen.get(&peer.member) {
            Some(seen) if seen.run != peer.run && seen.generation > peer.started_at => {
                Err(Refusal::RolledBack(peer.member))
            }
            _ => Ok(()),
        }
    }

    /// Notes a peer of this cluster that has passed [`check`](Self::check).
    pub fn meet(&mut self, peer: &Introduction) {
        if self.seen.len() < MOST_HEARD || self.addresses.contains_key(&peer.member) {
            self.heard.insert(peer.member, peer.address.clone());
            let seen = Seen { run: peer.run, generation: peer.started_at };
            let known = self.seen.entry(peer.member).or_insert(seen);
            if known.run != peer.run {
                *known = seen;
            }
        }
    }

    pub fn advance(&mut self, peer: &Introduction, generation: u64) {
        if let Some(seen) = self.seen.get_mut(&peer.member).filter(|it| it.run == peer.run) {
            seen.generation = seen.generation.max(generation);
        }
    }
}
