//! A sticky assignor: even, deterministic, and moving as few queues as possible.

use std::cmp::Reverse;
use std::collections::BTreeMap;

/// Divides queues among members as the library's own groups do, for a [host](crate::Group::host).
///
/// `owners` has an entry for each queue, which is set to one of `members`. Each member comes with
/// the number of other queues that it has. The totals end up as even as those numbers allow, and an
/// owner keeps its queue unless it has too many or is no longer a member.
///
/// ```
/// let mut owners = [Some("a"), Some("a"), Some("a"), None];
/// lastword::balance_queues([("a", 0), ("b", 0), ("busy", 5)], &mut owners);
/// assert_eq!(owners, [Some("a"), Some("a"), Some("b"), Some("b")]);
/// ```
pub fn balance_queues<'a, M: Ord + Clone + 'a>(
    members: impl IntoIterator<Item = (M, usize)>,
    owners: impl IntoIterator<Item = &'a mut Option<M>>,
) {
    let (others, mut owners) = (BTreeMap::from_iter(members), Vec::from_iter(owners));
    let (level, mut spare) = fill_level(others.values().copied().collect(), owners.len());
    let mut loads: BTreeMap<&M, usize> = others.iter().map(|(it, load)| (it, *load)).collect();
    for owner in &owners {
        if let Some(load) = owner.as_ref().and_then(|owner| loads.get_mut(owner)) {
            *load = load.saturating_add(1);
        }
    }
    // The larger quotas go to the members that already have the most.
    let mut ranked: Vec<_> = loads.into_iter().collect();
    ranked.sort_by_key(|(_, load)| Reverse(*load));
    let mut room = BTreeMap::new();
    for (member, _) in ranked {
        let Some(share) = level.checked_sub(others[member]) else { continue };
        room.insert(member, share + spare.min(1));
        spare = spare.saturating_sub(1);
    }
    for owner in &mut owners {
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

/// The load to which `queues` can raise all the `loads` below it, and how many are then left over.
fn fill_level(mut loads: Vec<usize>, mut queues: usize) -> (usize, usize) {
    loads.sort_unstable();
    for (count, &level) in (1..).zip(&loads) {
        let next = loads.get(count).filter(|next| **next - level <= queues / count);
        let Some(next) = next else {
            return (level.saturating_add(queues / count), queues % count);
        };
        queues -= (next - level) * count;
    }
    (0, 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn other_queues_count_towards_a_members_load() {
        let mut random = fastrand::Rng::with_seed(8);
        for _ in 0..2000 {
            let others = Vec::from_iter((0..random.usize(1..6)).map(|_| random.usize(..8)));
            let mut owners =
                Vec::from_iter((0..random.usize(..20)).map(|_| Some(random.usize(..7))));
            balance_queues(others.iter().copied().enumerate(), &mut owners);

            let mut totals = others.clone();
            owners.iter().for_each(|owner| totals[owner.unwrap()] += 1);
            let least = totals.iter().min().unwrap();
            assert!(
                owners.iter().all(|it| totals[it.unwrap()] <= least + 1),
                "{others:?} {totals:?}"
            );
            let before = owners.clone();
            balance_queues(others.iter().copied().enumerate(), &mut owners);
            assert_eq!(owners, before);
        }
    }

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
                balance_queues(members.iter().map(|member| (*member, 0)), &mut owners);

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
