//! A sticky assignor: even, deterministic, and moving as few queues as possible.

use std::cmp::Reverse;
use std::collections::BTreeMap;

/// Sets each entry of `owners`, one per queue, to one of `members`. Their loads then differ by at
/// most one. An owner keeps its queue unless it has too many or is no longer a member.
pub(super) fn balance<M: Ord + Clone>(members: &[M], owners: &mut [&mut Option<M>]) {
    let mut loads: BTreeMap<&M, usize> = members.iter().map(|member| (member, 0)).collect();
    for owner in owners.iter() {
        if let Some(load) = owner.as_ref().and_then(|owner| loads.get_mut(owner)) {
            *load += 1;
        }
    }
    // The larger quotas go to the members that already have the most.
    let mut ranked: Vec<_> = loads.into_iter().collect();
    ranked.sort_by_key(|(_, load)| Reverse(*load));
    let share = |rank: usize| (owners.len() + members.len() - 1 - rank) / members.len();
    let mut room: BTreeMap<_, _> =
        ranked.iter().enumerate().map(|(rank, (member, _))| (*member, share(rank))).collect();
    for owner in owners.iter_mut() {
        match owner.as_ref().and_then(|owner| room.get_mut(owner)) {
            Some(room @ 1..) => *room -= 1,
            _ => **owner = None,
        }
    }
    let mut takers = room.into_iter().flat_map(|(member, room)| std::iter::repeat_n(member, room));
    for owner in owners.iter_mut().filter(|owner| owner.is_none()) {
        **owner = takers.next().cloned();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_join_or_a_leave_moves_only_what_it_must() {
        let mut random = fastrand::Rng::with_seed(7);
        for queues in 0..40 {
            let (mut owners, mut members) = (vec![None; queues], Vec::new());
            for _ in 0..60 {
                let (member, before) = (random.u8(..9), owners.clone());
                let place = members.iter().position(|known| *known == member);
                match place {
                    Some(place) => _ = members.remove(place),
                    None => members.push(member),
                }
                balance(&members, &mut owners.iter_mut().collect::<Vec<_>>());

                for (old, new) in before.iter().zip(&owners).filter(|(old, new)| old != new) {
                    assert_eq!(*if place.is_some() { old } else { new }, Some(member));
                }
                let load = |member: &u8| owners.iter().filter(|it| **it == Some(*member)).count();
                let loads: Vec<_> = members.iter().map(load).collect();
                if let (Some(least), Some(most)) = (loads.iter().min(), loads.iter().max()) {
                    assert!(
                        most - least <= 1 && loads.iter().sum::<usize>() == queues,
                        "{loads:?}"
                    );
                }
            }
        }
    }
}
