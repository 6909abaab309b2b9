//! Operations on the access control list.

use std::collections::BTreeSet;

use lastword::ErrorKind;

use super::policy::Edit;
use super::{Guard, check_user_name};
use crate::model::Operation::{Alter, Describe};
use crate::model::{Acl, AclList, CLUSTER_NAME, PatternType, Problem, ResourceType, WILDCARD};
use crate::model::{Operation, Permission};
use crate::output::terminal;
use crate::server::service::{Error, Result, check_topic_name};

const MAX_ENTRIES: usize = 50_000;
const MAX_NAME_BYTES: usize = 1024;

#[derive(Clone, Debug)]
pub struct Acls(pub(in crate::server::service) Guard);

impl Acls {
    /// In order of user.
    pub fn list(&self) -> Result<AclList> {
        let control = self.0.control(Describe)?;
        control.read(|policy| AclList { acls: policy.acls.iter().cloned().collect() })
    }

    /// Adds all of the entries or none. One that is there already changes nothing.
    pub fn add(&self, entries: Vec<Acl>) -> Result {
        let control = self.0.control(Alter)?;
        entries.iter().try_for_each(check_acl)?;
        let (given, mut entries) =
            (BTreeSet::from_iter(entries.into_iter().map(canonical)), Vec::new());
        control.change(|policy| {
            entries = given.iter().filter(|acl| !policy.acls.contains(acl)).cloned().collect();
            if policy.acls.len() + entries.len() > MAX_ENTRIES {
                let text =
                    format_args!("the access control list has at most {MAX_ENTRIES} entries");
                return Err(Problem::new(ErrorKind::TooLarge, text).into());
            }
            Ok(entries.iter().cloned().map(Edit::AddAcl).collect())
        })?;
        entries.iter().for_each(|acl| tracing::info!(by = %self.0, "added the entry: {acl}"));
        Ok(())
    }

    /// Removes all of the entries, or none if one is not there: a typing error must not pass for a
    /// permission that was taken away.
    pub fn remove(&self, entries: Vec<Acl>) -> Result {
        let entries = Vec::from_iter(entries.into_iter().map(canonical));
        self.0.control(Alter)?.change(|policy| {
            match entries.iter().find(|acl| !policy.acls.contains(acl)) {
                None => Ok(entries.iter().cloned().map(Edit::RemoveAcl).collect()),
                Some(acl) => {
                    let text = format_args!("there is no entry to {acl}");
                    Err(Problem::new(ErrorKind::NotFound, text).into())
                }
            }
        })?;
        log_removed(&self.0, &entries);
        Ok(())
    }

    /// Removes the entries that match, in one step, and returns them.
    pub fn remove_matching(&self, matches: impl Fn(&Acl) -> bool) -> Result<Vec<Acl>> {
        let mut removed = Vec::new();
        self.0.control(Alter)?.change(|policy| {
            removed = policy.acls.iter().filter(|acl| matches(acl)).cloned().collect();
            Ok(removed.iter().cloned().map(Edit::RemoveAcl).collect())
        })?;
        log_removed(&self.0, &removed);
        Ok(removed)
    }
}

pub(super) fn log_removed(by: &Guard, entries: &[Acl]) {
    entries.iter().for_each(|acl| tracing::info!(%by, "removed the entry: {acl}"));
}

/// A client's IPv4 address is never compared in its IPv6 form.
fn canonical(acl: Acl) -> Acl {
    Acl { host: acl.host.map(|host| host.to_canonical()), ..acl }
}

/// Refuses an entry that could match nothing, since one that denies would then protect nothing.
pub fn check_acl(acl @ Acl { user, resource, name, pattern, .. }: &Acl) -> Result {
    // Kafka takes any operation on any resource, and tools rely on that to allow.
    if acl.permission == Permission::Deny {
        check_operation(acl)?;
    }
    if user != WILDCARD {
        check_user_name(user)?;
    }
    if !(1..=MAX_NAME_BYTES).contains(&name.len()) || name.contains(terminal::is_unsafe) {
        return Err(Error::invalid(format_args!(
            "an entry's name has 1 to {MAX_NAME_BYTES} bytes, with no control character"
        )));
    }
    let is_start_of_topic = || check_topic_name(name).is_ok() || [".", ".."].contains(&&**name);
    Err(Error::invalid(match (resource, pattern, &**name) {
        (_, PatternType::Literal, WILDCARD) => return Ok(()),
        (_, PatternType::Prefixed, WILDCARD) => "* stands for every name only if it is no prefix",
        (ResourceType::Cluster, PatternType::Literal, CLUSTER_NAME) => return Ok(()),
        (ResourceType::Cluster, ..) => "the only name of the cluster is kafka-cluster",
        (ResourceType::Topic, ..) if !is_start_of_topic() => {
            "a topic's name has only A-Z a-z 0-9 . _ -; for names with the same start, use a prefix"
        }
        _ => return Ok(()),
    }))
}

pub fn check_operation(Acl { resource, operation, .. }: &Acl) -> Result {
    let known = resource.operations();
    if *operation == Operation::All || known.contains(operation) {
        return Ok(());
    }
    let known = Vec::from_iter(known.iter().map(Operation::to_string)).join(", ");
    Err(Error::invalid(format_args!("a {resource} has no operation {operation}, only {known}")))
}
