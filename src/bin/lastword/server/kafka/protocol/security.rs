//! The requests that log in, and that manage users and the access control list.

use bytes::Bytes;

use super::codec::{DecodeError, Wire, WireReader, WireWriter, apis, schema};
use super::{Api, ApiRequest, Code};

/// The pattern type of a whole name, which is the only one that version 0 knows.
const LITERAL: i8 = 3;

apis! {
    SaslHandshake = 17, 0..=1, 32767: SaslHandshakeRequest => SaslHandshakeResponse;
    DescribeAcls = 29, 0..=3, 2: DescribeAclsRequest => DescribeAclsResponse;
    CreateAcls = 30, 0..=3, 2: CreateAclsRequest => CreateAclsResponse;
    DeleteAcls = 31, 0..=3, 2: DeleteAclsRequest => DeleteAclsResponse;
    SaslAuthenticate = 36, 0..=2, 2: SaslAuthenticateRequest => SaslAuthenticateResponse;
    DescribeUserScramCredentials = 50, 0..=0, 0:
        DescribeUserScramCredentialsRequest => DescribeUserScramCredentialsResponse;
    AlterUserScramCredentials = 51, 0..=0, 0:
        AlterUserScramCredentialsRequest => AlterUserScramCredentialsResponse;
}

schema! {
    struct SaslHandshakeRequest {
        mechanism: String,
    }
    struct SaslHandshakeResponse {
        error_code: Code,
        mechanisms: Vec<String>,
    }

    struct SaslAuthenticateRequest {
        auth_bytes: Bytes,
    }
    struct SaslAuthenticateResponse {
        error_code: Code,
        error_message: Option<String>,
        auth_bytes: Bytes,
        session_lifetime_ms: i64 [1..],
    }

    /// A field that is null, or has the code for "any", matches every entry.
    struct AclFilter {
        resource_type_filter: i8,
        resource_name_filter: Option<String>,
        pattern_type_filter: i8 [1..] = LITERAL,
        principal_filter: Option<String>,
        host_filter: Option<String>,
        operation: i8,
        permission_type: i8,
    }
    struct DescribeAclsResponse {
        throttle_time_ms: i32,
        error_code: Code,
        error_message: Option<String>,
        resources: Vec<ResourceAcls>,
    }
    struct ResourceAcls {
        resource_type: i8,
        resource_name: String,
        pattern_type: i8 [1..] = LITERAL,
        acls: Vec<AclDescription>,
    }
    struct AclDescription {
        principal: String,
        host: String,
        operation: i8,
        permission_type: i8,
    }

    struct CreateAclsRequest {
        creations: Vec<AclCreation>,
    }
    struct AclCreation {
        resource_type: i8,
        resource_name: String,
        resource_pattern_type: i8 [1..] = LITERAL,
        principal: String,
        host: String,
        operation: i8,
        permission_type: i8,
    }
    struct CreateAclsResponse {
        throttle_time_ms: i32,
        results: Vec<AclCreationResult>,
    }
    struct AclCreationResult {
        error_code: Code,
        error_message: Option<String>,
    }

    struct DeleteAclsRequest {
        filters: Vec<AclFilter>,
    }
    struct DeleteAclsResponse {
        throttle_time_ms: i32,
        filter_results: Vec<AclFilterResult>,
    }
    struct AclFilterResult {
        error_code: Code,
        error_message: Option<String>,
        matching_acls: Vec<DeletedAcl>,
    }
    struct DeletedAcl {
        error_code: Code,
        error_message: Option<String>,
        resource_type: i8,
        resource_name: String,
        pattern_type: i8 [1..] = LITERAL,
        principal: String,
        host: String,
        operation: i8,
        permission_type: i8,
    }

    struct DescribeUserScramCredentialsRequest {
        users: Option<Vec<UserName>>,
    }
    struct UserName {
        name: String,
    }
    struct DescribeUserScramCredentialsResponse {
        throttle_time_ms: i32,
        error_code: Code,
        error_message: Option<String>,
        results: Vec<DescribedUser>,
    }
    struct DescribedUser {
        user: String,
        error_code: Code,
        error_message: Option<String>,
        credential_infos: Vec<CredentialInfo>,
    }
    struct CredentialInfo {
        mechanism: i8,
        iterations: i32,
    }

    struct AlterUserScramCredentialsRequest {
        deletions: Vec<CredentialDeletion>,
        upsertions: Vec<CredentialUpsertion>,
    }
    struct CredentialDeletion {
        name: String,
        mechanism: i8,
    }
    struct CredentialUpsertion {
        name: String,
        mechanism: i8,
        iterations: i32,
        salt: Bytes,
        salted_password: Bytes,
    }
    struct AlterUserScramCredentialsResponse {
        throttle_time_ms: i32,
        results: Vec<AlteredUser>,
    }
    struct AlteredUser {
        user: String,
        error_code: Code,
        error_message: Option<String>,
    }
}

pub type DescribeAclsRequest = AclFilter;
