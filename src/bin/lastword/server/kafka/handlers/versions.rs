//! ApiVersions, the one request that is answered before a client has logged in.

use crate::server::kafka::protocol::*;

/// Each feature with its level, which cannot be changed. Clients use KIP-890's transactions only
/// where `transaction.version` is 2.
const FEATURES: [(&str, i16); 2] = [("group.version", 1), ("transaction.version", 2)];
/// Clients take the features only from an epoch that is not negative.
const FEATURES_EPOCH: i64 = 0;
/// Older clients fail on a supported feature whose least level is 0.
const FIRST_WITH_LEVEL_ZERO: i16 = 4;

pub fn api_versions(header: &RequestHeader, _: ApiVersionsRequest) -> ApiVersionsResponse {
    let range = |api: &Api| {
        let (min_version, max_version) = api.versions().into_inner();
        ApiRange { api_key: api.key(), min_version, max_version }
    };
    let error_code = if header.is_supported() { Code::NONE } else { Code::UNSUPPORTED_VERSION };
    let api_keys = Api::ALL.iter().map(range).collect();
    let supported = FEATURES.map(|(name, max_version)| SupportedFeature {
        name: name.into(),
        min_version: 0,
        max_version,
    });
    let finalized = FEATURES.map(|(name, level)| FinalizedFeature {
        name: name.into(),
        max_version_level: level,
        min_version_level: level,
    });
    ApiVersionsResponse {
        error_code,
        api_keys,
        throttle_time_ms: 0,
        supported_features: supported
            .into_iter()
            .filter(|_| header.version >= FIRST_WITH_LEVEL_ZERO)
            .collect(),
        finalized_features_epoch: FEATURES_EPOCH,
        finalized_features: finalized.into(),
    }
}
