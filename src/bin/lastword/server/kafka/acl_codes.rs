//! The entries of the access control list, and filters for them, in Kafka's numbers and words.

use std::net::IpAddr;

use super::protocol::{AclCreation, AclFilter, ApiResult, Code};
use crate::model::{Acl, Operation, PatternType, Permission, ResourceType, WILDCARD};

const USER_PREFIX: &str = "User:";
/// In a filter, for any of the types, operations or permissions.
const ANY: i8 = 1;
/// As a filter's pattern type, for every entry that bears on the resource with that name.
const MATCH: i8 = 2;

const RESOURCES: [(ResourceType, i8); 4] = {
    use ResourceType::*;
    [(Topic, 2), (Group, 3), (Cluster, 4), (TransactionalId, 5)]
};
const PATTERNS: [(PatternType, i8); 2] = [(PatternType::Literal, 3), (PatternType::Prefixed, 4)];
const PERMISSIONS: [(Permission, i8); 2] = [(Permission::Deny, 2), (Permission::Allow, 3)];
const OPERATIONS: [(Operation, i8); 11] = {
    use Operation::*;
    [
        (All, 2),
        (Read, 3),
        (Write, 4),
        (Create, 5),
        (Delete, 6),
        (Alter, 7),
        (Describe, 8),
        (ClusterAction, 9),
        (DescribeConfigs, 10),
        (AlterConfigs, 11),
        (IdempotentWrite, 12),
    ]
};

/// Kafka's code for "unknown" is 0.
pub fn code_of<T: PartialEq>(table: &[(T, i8)], value: T) -> i8 {
    table.iter().find(|it| it.0 == value).map_or(0, |it| it.1)
}

fn value_of<T: Copy>(table: &[(T, i8)], code: i8, what: &str) -> ApiResult<T> {
    let unknown =
        || Code::INVALID_REQUEST.error(format_args!("an entry cannot have the {what} {code}"));
    table.iter().find(|it| it.1 == code).map(|it| it.0).ok_or_else(unknown)
}

pub fn operation_code(operation: Operation) -> i8 {
    code_of(&OPERATIONS, operation)
}

pub fn decode(entry: AclCreation) -> ApiResult<Acl> {
    let no_user = || Code::INVALID_REQUEST.error("a principal is User:NAME, or User:* for all");
    let no_host = || Code::INVALID_REQUEST.error("a host is an IP address, or * for all");
    Ok(Acl {
        user: entry.principal.strip_prefix(USER_PREFIX).ok_or_else(no_user)?.into(),
        resource: value_of(&RESOURCES, entry.resource_type, "resource type")?,
        pattern: value_of(&PATTERNS, entry.resource_pattern_type, "pattern type")?,
        operation: value_of(&OPERATIONS, entry.operation, "operation")?,
        permission: value_of(&PERMISSIONS, entry.permission_type, "permission type")?,
        host: parse_host(&entry.host).ok_or_else(no_host)?,
        name: entry.resource_name,
    })
}

pub fn encode(acl: Acl) -> AclCreation {
    AclCreation {
        resource_type: code_of(&RESOURCES, acl.resource),
        resource_name: acl.name,
        resource_pattern_type: code_of(&PATTERNS, acl.pattern),
        principal: format!("{USER_PREFIX}{}", acl.user),
        host: acl.host.map_or(WILDCARD.into(), |host| host.to_string()),
        operation: operation_code(acl.operation),
        permission_type: code_of(&PERMISSIONS, acl.permission),
    }
}

fn parse_host(text: &str) -> Option<Option<IpAddr>> {
    let address = || text.parse().ok().map(|it: IpAddr| Some(it.to_canonical()));
    if text == WILDCARD { Some(None) } else { address() }
}

/// A filter may name types and operations that no entry here can have. It then matches nothing.
pub fn check_filter(filter: &AclFilter) -> ApiResult {
    let codes = [
        filter.resource_type_filter,
        filter.pattern_type_filter,
        filter.operation,
        filter.permission_type,
    ];
    let unknown =
        || Code::INVALID_REQUEST.error("the filter has a field with the code for unknown");
    codes.iter().all(|code| *code >= ANY).then_some(()).ok_or_else(unknown)
}

pub fn matches(filter: &AclFilter, acl: &Acl) -> bool {
    let is = |wanted, code| wanted == ANY || wanted == code;
    let has_name = |name: &String| match (filter.pattern_type_filter, acl.pattern) {
        (MATCH, PatternType::Literal) => acl.name == *name || acl.name == WILDCARD,
        (MATCH, PatternType::Prefixed) => name.starts_with(&acl.name),
        _ => acl.name == *name,
    };
    let has_user = |it: &String| it.strip_prefix(USER_PREFIX) == Some(&acl.user);
    is(filter.resource_type_filter, code_of(&RESOURCES, acl.resource))
        && (filter.pattern_type_filter == MATCH
            || is(filter.pattern_type_filter, code_of(&PATTERNS, acl.pattern)))
        && is(filter.operation, operation_code(acl.operation))
        && is(filter.permission_type, code_of(&PERMISSIONS, acl.permission))
        && filter.resource_name_filter.as_ref().is_none_or(has_name)
        && filter.principal_filter.as_ref().is_none_or(has_user)
        && filter.host_filter.as_ref().is_none_or(|it| parse_host(it) == Some(acl.host))
}
