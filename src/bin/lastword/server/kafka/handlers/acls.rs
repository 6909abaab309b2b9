//! DescribeAcls, CreateAcls and DeleteAcls.

use std::collections::BTreeMap;

use super::{Broker, RequestContext, Response};
use crate::model::{Acl, Operation};
use crate::server::kafka::acl_codes::{check_filter, decode, encode, matches};
use crate::server::kafka::protocol::*;
use crate::server::service::{Resource, check_acl};

/// Each filter is tried on every entry.
const MAX_FILTERS: usize = 1000;

pub fn describe(cx: &RequestContext, filter: DescribeAclsRequest) -> DescribeAclsResponse {
    let all = cx.broker.service.acls.list().map_err(ApiError::from);
    let (error_code, error_message) = match all.and_then(|all| check_filter(&filter).map(|()| all))
    {
        Ok(all) => {
            let resources = by_resource(all.acls.into_iter().filter(|acl| matches(&filter, acl)));
            return DescribeAclsResponse { resources, ..Default::default() };
        }
        Err(error) => (error.code, Some(error.message)),
    };
    DescribeAclsResponse { error_code, error_message, ..Default::default() }
}

fn by_resource(entries: impl Iterator<Item = Acl>) -> Vec<ResourceAcls> {
    let mut resources = BTreeMap::<_, Vec<_>>::new();
    for it in entries.map(encode) {
        let AclCreation { principal, host, operation, permission_type, .. } = it;
        let resource = (it.resource_type, it.resource_name, it.resource_pattern_type);
        let description = AclDescription { principal, host, operation, permission_type };
        resources.entry(resource).or_default().push(description);
    }
    let with_entries = |((resource_type, resource_name, pattern_type), acls)| ResourceAcls {
        resource_type,
        resource_name,
        pattern_type,
        acls,
    };
    resources.into_iter().map(with_entries).collect()
}

/// The valid entries are stored in one step.
pub fn create(broker: &Broker, request: CreateAclsRequest) -> CreateAclsResponse {
    let (allowed, mut valid) = (check_may_change(broker), Vec::new());
    let mut check = |entry| {
        let acl = allowed.clone().and_then(|()| decode(entry))?;
        Ok(check_acl(&acl).map(|()| valid.push(acl))?)
    };
    let checked = Vec::from_iter(request.creations.into_iter().map(&mut check));
    let stored = allowed.and_then(|()| Ok(broker.service.acls.add(valid)?));
    let results = checked.into_iter().map(|checked: ApiResult| {
        let (error_code, error_message) = code_and_message(checked.and(stored.clone()));
        AclCreationResult { error_code, error_message }
    });
    CreateAclsResponse { results: results.collect(), ..Default::default() }
}

pub async fn delete(cx: RequestContext, request: DeleteAclsRequest) -> Response {
    let filter_results =
        cx.broker.blocking(|broker| delete_matching(broker, request.filters)).await;
    cx.respond_large(DeleteAclsResponse { filter_results, ..Default::default() }).await
}

/// An entry is reported under the first filter that matches it.
fn delete_matching(broker: &Broker, filters: Vec<AclFilter>) -> Vec<AclFilterResult> {
    let too_many =
        || Code::INVALID_REQUEST.error(format_args!("a request has at most {MAX_FILTERS} filters"));
    let first_match = |acl: &Acl| filters.iter().position(|filter| matches(filter, acl));
    let removed = check_may_change(broker)
        .and_then(|()| (filters.len() <= MAX_FILTERS).then_some(()).ok_or_else(too_many))
        .and_then(|()| {
            Ok(broker.service.acls.remove_matching(|acl| first_match(acl).is_some())?)
        });
    let mut results = Vec::from_iter(filters.iter().map(|filter| {
        let done = removed.as_ref().map_err(ApiError::clone).and(check_filter(filter));
        let (error_code, error_message) = code_and_message(done);
        AclFilterResult { error_code, error_message, matching_acls: Vec::new() }
    }));
    for acl in removed.unwrap_or_default() {
        let Some(index) = first_match(&acl) else { continue };
        let it = encode(acl);
        results[index].matching_acls.push(DeletedAcl {
            resource_type: it.resource_type,
            resource_name: it.resource_name,
            pattern_type: it.resource_pattern_type,
            principal: it.principal,
            host: it.host,
            operation: it.operation,
            permission_type: it.permission_type,
            ..Default::default()
        });
    }
    results
}

/// The service checks it too. This puts the denial before any complaint about an entry.
fn check_may_change(broker: &Broker) -> ApiResult {
    Ok(broker.service.guard.check(Operation::Alter, Resource::Cluster)?)
}
