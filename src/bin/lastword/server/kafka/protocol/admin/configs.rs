//! The requests that read and change settings.

use super::super::codec::{DecodeError, Wire, WireReader, WireWriter, apis, schema};
use super::{Api, ApiRequest, Code, ConfigEntry};

apis! {
    DescribeConfigs = 32, 0..=4, 4: DescribeConfigsRequest => DescribeConfigsResponse;
    AlterConfigs = 33, 0..=2, 2: AlterConfigsRequest => AlterConfigsResponse;
    IncrementalAlterConfigs = 44, 0..=1, 1:
        IncrementalAlterConfigsRequest => IncrementalAlterConfigsResponse;
}

schema! {
    struct DescribeConfigsRequest {
        resources: Vec<ConfigQuery>,
        include_synonyms: bool [1..],
        include_documentation: bool [3..],
    }
    struct ConfigQuery {
        resource_type: i8,
        resource_name: String,
        configuration_keys: Option<Vec<String>>,
    }
    struct DescribeConfigsResponse {
        throttle_time_ms: i32,
        resources: Vec<DescribedResource>,
    }
    struct DescribedResource {
        error_code: Code,
        error_message: Option<String>,
        resource_type: i8,
        resource_name: String,
        configs: Vec<DescribedConfig>,
    }
    struct DescribedConfig {
        name: String,
        value: Option<String>,
        read_only: bool,
        is_default: bool [0],
        config_source: i8 [1..] = -1,
        is_sensitive: bool,
        synonyms: Vec<Synonym> [1..],
        config_type: i8 [3..],
        documentation: Option<String> [3..],
    }
    struct Synonym {
        name: String,
        value: Option<String>,
        source: i8,
    }

    struct IncrementalAlterConfigsRequest {
        resources: Vec<ResourceChanges>,
        validate_only: bool,
    }
    struct ResourceChanges {
        resource_type: i8,
        resource_name: String,
        configs: Vec<ConfigChange>,
    }
    struct ConfigChange {
        name: String,
        config_operation: i8,
        value: Option<String>,
    }
    struct IncrementalAlterConfigsResponse {
        throttle_time_ms: i32,
        resources: Vec<AlteredResource>,
    }
    struct AlteredResource {
        error_code: Code,
        error_message: Option<String>,
        resource_type: i8,
        resource_name: String,
    }

    struct AlterConfigsRequest {
        resources: Vec<ResourceConfigs>,
        validate_only: bool,
    }
    struct ResourceConfigs {
        resource_type: i8,
        resource_name: String,
        configs: Vec<ConfigEntry>,
    }
    struct AlterConfigsResponse {
        throttle_time_ms: i32,
        resources: Vec<AlteredResource>,
    }
}
