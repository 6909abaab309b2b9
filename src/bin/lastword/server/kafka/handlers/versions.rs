//! ApiVersions, the one request that is answered before a client has logged in.

use crate::server::kafka::protocol::*;

pub fn api_versions(header: &RequestHeader, _: ApiVersionsRequest) -> ApiVersionsResponse {
    let range = |api: &Api| {
        let (min_version, max_version) = api.versions().into_inner();
        ApiRange { api_key: api.key(), min_version, max_version }
    };
    let error_code = if header.is_supported() { Code::NONE } else { Code::UNSUPPORTED_VERSION };
    let api_keys = Api::ALL.iter().map(range).collect();
    ApiVersionsResponse { error_code, api_keys, ..Default::default() }
}
