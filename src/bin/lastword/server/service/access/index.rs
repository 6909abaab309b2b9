//! The entries of the access control list, by user and by resource, so that the cost of a decision
//! does not grow with entries that do not bear on it.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Included, Unbounded};

use crate::model::{Acl, PatternType, ResourceType, WILDCARD};

type ByName = BTreeMap<String, BTreeSet<Acl>>;
type ByPattern = BTreeMap<(ResourceType, PatternType), ByName>;

/// It holds no empty map or set.
#[derive(Default)]
pub struct AclIndex {
    by_user: BTreeMap<String, ByPattern>,
    len: usize,
}

impl AclIndex {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn iter(&self) -> impl Iterator<Item = &Acl> {
        self.by_user.values().flat_map(entries)
    }

    /// The entries that have exactly this `user`.
    pub fn of_user(&self, user: &str) -> impl Iterator<Item = &Acl> + use<'_> {
        self.by_user.get(user).into_iter().flat_map(entries)
    }

    pub fn contains(&self, acl: &Acl) -> bool {
        let by_name = self.by_name(&acl.user, acl.resource, acl.pattern);
        by_name.and_then(|it| it.get(&acl.name)).is_some_and(|it| it.contains(acl))
    }

    pub fn insert(&mut self, acl: Acl) {
        let by_pattern = self.by_user.entry(acl.user.clone()).or_default();
        let by_name = by_pattern.entry((acl.resource, acl.pattern)).or_default();
        self.len += usize::from(by_name.entry(acl.name.clone()).or_default().insert(acl));
    }

    pub fn remove(&mut self, acl: &Acl) {
        let Some(by_pattern) = self.by_user.get_mut(&acl.user) else { return };
        let Some(by_name) = by_pattern.get_mut(&(acl.resource, acl.pattern)) else { return };
        let Some(same_name) = by_name.get_mut(&acl.name) else { return };
        self.len -= usize::from(same_name.remove(acl));
        if same_name.is_empty() {
            by_name.remove(&acl.name);
        }
        by_pattern.retain(|_, by_name| !by_name.is_empty());
        if by_pattern.is_empty() {
            self.by_user.remove(&acl.user);
        }
    }

    /// The entries that cover a user and a resource, by name, by prefix or by a wildcard.
    pub fn covering<'a>(
        &'a self,
        user: &'a str,
        resource: ResourceType,
        name: &'a str,
    ) -> impl Iterator<Item = &'a Acl> {
        [user, WILDCARD].into_iter().flat_map(move |user| {
            let with = |pattern| self.by_name(user, resource, pattern).into_iter();
            let literal =
                with(PatternType::Literal).flat_map(move |it| [it.get(name), it.get(WILDCARD)]);
            let prefixed = with(PatternType::Prefixed).flat_map(move |it| prefixes_of(name, it));
            literal.flatten().chain(prefixed).flatten()
        })
    }

    fn by_name(&self, user: &str, resource: ResourceType, pattern: PatternType) -> Option<&ByName> {
        self.by_user.get(user)?.get(&(resource, pattern))
    }
}

fn entries(by_pattern: &ByPattern) -> impl Iterator<Item = &Acl> {
    by_pattern.values().flat_map(ByName::values).flatten()
}

/// Walks down from `name`. A key that is no prefix of it rules out all that are longer than what
/// the two share.
fn prefixes_of<'a>(name: &'a str, keys: &'a ByName) -> impl Iterator<Item = &'a BTreeSet<Acl>> {
    let mut end = Included(name);
    std::iter::from_fn(move || {
        loop {
            let (key, found) = keys.range::<str, _>((Unbounded, end)).next_back()?;
            if name.starts_with(key) {
                end = Excluded(key);
                return Some(found);
            }
            let shared = name.chars().zip(key.chars()).take_while(|(a, b)| a == b);
            end = Included(&name[..shared.map(|(it, _)| it.len_utf8()).sum()]);
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Operation, Permission};

    #[test]
    fn it_finds_what_a_search_of_every_entry_finds() {
        let mut random = fastrand::Rng::with_seed(1);
        let word = |random: &mut fastrand::Rng| {
            let length = random.usize(..4);
            String::from_iter((0..length).map(|_| ['a', 'é', 'è', '*'][random.usize(..4)]))
        };
        let (mut index, mut all) = (AclIndex::default(), BTreeSet::new());
        for _ in 0..3000 {
            let acl = Acl {
                user: ["u", "v", WILDCARD][random.usize(..3)].into(),
                resource: [ResourceType::Topic, ResourceType::Group][random.usize(..2)],
                name: word(&mut random),
                pattern: [PatternType::Literal, PatternType::Prefixed][random.usize(..2)],
                operation: Operation::Read,
                permission: Permission::Allow,
                host: None,
            };
            assert_eq!(index.contains(&acl), all.contains(&acl));
            if random.u8(..3) == 0 {
                index.insert(acl.clone());
                all.insert(acl);
            } else {
                index.remove(&acl);
                all.remove(&acl);
            }
            let name = word(&mut random);
            let covers = |it: &&Acl| {
                let has_name = match it.pattern {
                    PatternType::Literal => it.name == name || it.name == WILDCARD,
                    PatternType::Prefixed => name.starts_with(&it.name),
                };
                has_name && it.user != "v" && it.resource == ResourceType::Topic
            };
            let found = BTreeSet::from_iter(index.covering("u", ResourceType::Topic, &name));
            assert_eq!(found, all.iter().filter(covers).collect(), "{name}");
            assert_eq!(index.len(), all.len());
        }
        assert_eq!(BTreeSet::from_iter(index.iter().cloned()), all);
        all.iter().for_each(|acl| index.remove(acl));
        assert!(index.by_user.is_empty());
    }
}
