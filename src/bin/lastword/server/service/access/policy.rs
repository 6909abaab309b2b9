//! The users and the access control list, and the one function that decides by them.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::index::AclIndex;
use super::verifier::{Verifier, random_bytes};
use crate::model::{
    Acl, CLUSTER_NAME, Host, Operation, PatternType, Permission, ResourceType, WILDCARD,
};

#[derive(Clone, Copy, Debug)]
pub enum Resource<'a> {
    Topic(&'a str),
    Group(&'a str),
    TransactionalId(&'a str),
    Cluster,
}

impl<'a> Resource<'a> {
    pub(super) fn new(kind: ResourceType, name: &'a str) -> Self {
        match kind {
            ResourceType::Topic => Self::Topic(name),
            ResourceType::Group => Self::Group(name),
            ResourceType::TransactionalId => Self::TransactionalId(name),
            ResourceType::Cluster => Self::Cluster,
        }
    }

    pub fn parts(self) -> (ResourceType, &'a str) {
        match self {
            Self::Topic(name) => (ResourceType::Topic, name),
            Self::Group(name) => (ResourceType::Group, name),
            Self::TransactionalId(name) => (ResourceType::TransactionalId, name),
            Self::Cluster => (ResourceType::Cluster, CLUSTER_NAME),
        }
    }
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct User {
    pub admin: bool,
    /// One for each mechanism at most, the latest first.
    pub verifiers: Vec<Arc<Verifier>>,
    /// Whether all of them were made from one password, and so go together when that changes.
    pub one_password: bool,
}

#[derive(Clone)]
pub enum Caller {
    /// Whoever can open the store's directory.
    Operator,
    /// A client of a server that demands no login.
    Anonymous,
    /// Its login lasts as long as the user has this very verifier.
    User { name: String, verifier: Arc<Verifier>, host: Host },
}

impl Display for Caller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Operator => f.write_str("the operator"),
            Self::Anonymous => f.write_str("a client with no user"),
            Self::User { name, host, .. } => write!(f, "user {name:?} at {host}"),
        }
    }
}

/// How much a caller may do now.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Standing {
    /// Its login has ended, or is now demanded.
    LoggedOut,
    /// What the entries allow.
    Limited,
    Admin,
}

pub enum Edit {
    /// `None` removes the user.
    User(String, Option<User>),
    AddAcl(Acl),
    RemoveAcl(Acl),
}

/// The default lets nobody in but the operator.
#[derive(Default)]
pub struct Policy {
    pub users: BTreeMap<String, User>,
    pub acls: AclIndex,
    /// It ends with the first user, and the removal of the last does not bring it back.
    pub admits_anonymous: bool,
    /// From which the salts of unknown users follow. It is stored with the first user.
    pub secret: Vec<u8>,
}

impl Policy {
    pub fn without_users() -> Self {
        Self { admits_anonymous: true, secret: random_bytes::<32>().into(), ..Self::default() }
    }

    /// A stored secret shows that there have been users, even if their table is lost.
    pub fn set_secret(&mut self, stored: &[u8]) {
        (self.secret, self.admits_anonymous) = (stored.into(), false);
    }

    pub fn apply(&mut self, edit: Edit) {
        match edit {
            Edit::User(name, Some(mut user)) => {
                // Logins last through a change that was read from a table and kept their verifier.
                for old in self.users.get(&name).iter().flat_map(|it| &it.verifiers) {
                    let same = user.verifiers.iter_mut().filter(|new| new.is_copy_of(old));
                    same.for_each(|new| *new = Arc::clone(old));
                }
                self.users.insert(name, user);
                self.admits_anonymous = false;
            }
            Edit::User(name, None) => _ = self.users.remove(&name),
            Edit::AddAcl(acl) => self.acls.insert(acl),
            Edit::RemoveAcl(acl) => self.acls.remove(&acl),
        }
    }

    pub fn standing(&self, caller: &Caller) -> Standing {
        match caller {
            Caller::Operator => Standing::Admin,
            Caller::Anonymous if self.admits_anonymous => Standing::Admin,
            Caller::Anonymous => Standing::LoggedOut,
            Caller::User { name, verifier, .. } => {
                let has_it =
                    |user: &&User| user.verifiers.iter().any(|it| Arc::ptr_eq(it, verifier));
                match self.users.get(name).filter(has_it) {
                    None => Standing::LoggedOut,
                    Some(User { admin: true, .. }) => Standing::Admin,
                    Some(_) => Standing::Limited,
                }
            }
        }
    }

    pub fn allows(&self, caller: &Caller, operation: Operation, resource: Resource<'_>) -> bool {
        self.decide(caller, operation, resource) == Some(Permission::Allow)
    }

    /// A user who is no admin needs an entry that allows it, and none that denies it. `None` if no
    /// entry says either.
    pub fn decide(
        &self,
        caller: &Caller,
        operation: Operation,
        resource: Resource<'_>,
    ) -> Option<Permission> {
        let standing = self.standing(caller);
        let (Standing::Limited, Caller::User { name: user, host, .. }) = (standing, caller) else {
            return Some(if standing == Standing::Admin {
                Permission::Allow
            } else {
                Permission::Deny
            });
        };
        let ((kind, name), mut is_allowed) = (resource.parts(), false);
        let entries = self.acls.covering(user, kind, name);
        for acl in entries.filter(|acl| acl.host.is_none_or(|it| it == *host)) {
            let is_named = acl.operation == operation || acl.operation == Operation::All;
            match acl.permission {
                Permission::Deny if is_named => return Some(Permission::Deny),
                Permission::Deny => {}
                Permission::Allow => is_allowed |= is_named || implies(acl.operation, operation),
            }
        }
        is_allowed.then_some(Permission::Allow)
    }

    /// Whether there is any name of a topic to which the caller may write.
    pub fn allows_some_write(&self, caller: &Caller) -> bool {
        let Caller::User { name: user, .. } = caller else { return false };
        let mut entries = self.acls.of_user(user).chain(self.acls.of_user(WILDCARD));
        entries.any(|acl| {
            // No entry has a control character, so only a prefix can deny this name.
            let longer = (acl.pattern == PatternType::Prefixed).then(|| format!("{}\0", acl.name));
            let topic = Resource::Topic(longer.as_ref().unwrap_or(&acl.name));
            acl.resource == ResourceType::Topic && self.allows(caller, Operation::Write, topic)
        })
    }
}

fn implies(allowed: Operation, wanted: Operation) -> bool {
    use Operation::*;
    matches!(
        (allowed, wanted),
        (Read | Write | Delete | Alter, Describe) | (AlterConfigs, DescribeConfigs)
    )
}

#[cfg(test)]
mod tests {
    use Operation::*;

    use super::*;
    use crate::model::Mechanism;

    const HOST: [u8; 4] = [127, 0, 0, 1];

    fn add_user(policy: &mut Policy, admin: bool) -> Caller {
        let verifier = Arc::new(Verifier::decoy(Mechanism::Sha256, &random_bytes::<8>(), ""));
        let user = User { admin, verifiers: vec![Arc::clone(&verifier)], one_password: true };
        policy.apply(Edit::User("ann".into(), Some(user)));
        Caller::User { name: "ann".into(), verifier, host: HOST.into() }
    }

    fn entry(permission: Permission, operation: Operation, name: &str) -> Acl {
        let prefix = name.strip_suffix("...");
        let pattern = prefix.map_or(PatternType::Literal, |_| PatternType::Prefixed);
        let (user, name) = ("ann".into(), prefix.unwrap_or(name).into());
        Acl {
            user,
            resource: ResourceType::Topic,
            name,
            pattern,
            operation,
            permission,
            host: None,
        }
    }

    fn with(entries: impl IntoIterator<Item = Acl>) -> (Policy, Caller) {
        let mut policy = Policy::default();
        entries.into_iter().for_each(|acl| policy.apply(Edit::AddAcl(acl)));
        let caller = add_user(&mut policy, false);
        (policy, caller)
    }

    fn allowed(entries: impl IntoIterator<Item = Acl>) -> Vec<Operation> {
        let ((policy, caller), all) = (with(entries), ResourceType::Topic.operations());
        all.iter()
            .copied()
            .filter(|it| policy.allows(&caller, *it, Resource::Topic("ab")))
            .collect()
    }

    #[test]
    fn an_entry_allows_its_operation_and_what_that_includes_and_no_more() {
        let allow = |operation| allowed([entry(Permission::Allow, operation, "ab")]);
        assert_eq!(allowed([]), []);
        for operation in [Read, Write, Delete, Alter] {
            assert_eq!(allow(operation), [operation, Describe]);
        }
        assert_eq!(allow(Create), [Create]);
        assert_eq!(allow(AlterConfigs), [DescribeConfigs, AlterConfigs]);
        assert_eq!(allow(All), ResourceType::Topic.operations());
    }

    #[test]
    fn a_denial_wins_however_wide_or_narrow_and_includes_nothing() {
        for (allow, deny) in [("ab", "*"), ("*", "ab"), ("ab", "a..."), ("a...", "ab...")] {
            let allow = entry(Permission::Allow, Read, allow);
            assert_eq!(allowed([allow.clone(), entry(Permission::Deny, Read, deny)]), [Describe]);
            assert_eq!(allowed([allow, entry(Permission::Deny, All, deny)]), []);
        }
    }

    #[test]
    fn an_entry_with_a_host_counts_only_for_that_host() {
        let from = |host: [u8; 4]| Acl {
            host: Some(host.into()),
            ..entry(Permission::Allow, Create, "ab")
        };
        assert_eq!(allowed([from(HOST)]), [Create]);
        assert_eq!(allowed([from([127, 0, 0, 2])]), []);
    }

    #[test]
    fn some_write_is_allowed_unless_a_denial_covers_every_allowed_name() {
        let may = |allow, deny| {
            let entries =
                [entry(Permission::Allow, Write, allow), entry(Permission::Deny, Write, deny)];
            let (policy, caller) = with(entries);
            policy.allows_some_write(&caller)
        };
        assert!(may("a", "b") && may("a...", "a") && may("a...", "ab...") && may("*", "a..."));
        assert!(!may("a", "a") && !may("ab...", "a...") && !may("a", "*") && !may("*", "*"));
    }

    #[test]
    fn a_login_ends_with_its_verifier_even_if_the_name_comes_back() {
        let mut policy = Policy::default();
        let first = add_user(&mut policy, true);
        assert!(policy.allows(&first, Alter, Resource::Cluster));
        let second = add_user(&mut policy, true);
        assert!(!policy.allows(&first, Alter, Resource::Cluster));
        policy.apply(Edit::User("ann".into(), None));
        assert!(!policy.allows(&second, Alter, Resource::Cluster));
    }

    #[test]
    fn removing_the_last_user_does_not_let_everybody_in() {
        let mut policy = Policy { admits_anonymous: true, ..Policy::default() };
        assert!(policy.allows(&Caller::Anonymous, Alter, Resource::Cluster));
        add_user(&mut policy, true);
        policy.apply(Edit::User("ann".into(), None));
        assert!(!policy.allows(&Caller::Anonymous, Describe, Resource::Cluster));
    }
}
