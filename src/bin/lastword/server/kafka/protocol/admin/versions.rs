//! The request that tells which versions and features the server has.

use super::super::codec::{DecodeError, Wire, WireReader, WireWriter, apis, schema};
use super::{Api, ApiRequest, Code};

apis! {
    ApiVersions = 18, 0..=4, 3: ApiVersionsRequest => ApiVersionsResponse;
}

schema! {
    struct ApiVersionsRequest {
        client_software_name: String [3..],
        client_software_version: String [3..],
    }
    struct ApiVersionsResponse {
        error_code: Code,
        api_keys: Vec<ApiRange>,
        throttle_time_ms: i32 [1..],
    } tagged {
        0 => supported_features: Vec<SupportedFeature>,
        1 => finalized_features_epoch: i64 = -1,
        2 => finalized_features: Vec<FinalizedFeature>,
    }
    struct ApiRange {
        api_key: i16,
        min_version: i16,
        max_version: i16,
    }
    struct SupportedFeature {
        name: String,
        min_version: i16,
        max_version: i16,
    }
    struct FinalizedFeature {
        name: String,
        max_version_level: i16,
        min_version_level: i16,
    }
}
