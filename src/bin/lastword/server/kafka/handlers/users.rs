//! The requests that describe and change users, and those of SASL where no login is due.

use std::collections::BTreeMap;

use lastword::ErrorKind;

use super::repeated_items::{Duplicates, distinct};
use super::{Broker, RequestContext};
use crate::model::{CredentialSummary, Mechanism};
use crate::server::kafka::{acl_codes::code_of, protocol::*};
use crate::server::log::warn;
use crate::server::service::{CredentialChange, Error, Verifier};

const MECHANISMS: [(Mechanism, i8); 2] = [(Mechanism::Sha256, 1), (Mechanism::Sha512, 2)];

pub fn handshake(cx: &RequestContext, _: SaslHandshakeRequest) -> SaslHandshakeResponse {
    SaslHandshakeResponse { error_code: no_login_due(cx).code, ..Default::default() }
}

pub fn authenticate(cx: &RequestContext, _: SaslAuthenticateRequest) -> SaslAuthenticateResponse {
    let error = no_login_due(cx);
    SaslAuthenticateResponse {
        error_code: error.code,
        error_message: Some(error.message),
        ..Default::default()
    }
}

fn no_login_due(cx: &RequestContext) -> ApiError {
    let reason = match cx.broker.service.guard.user() {
        Some(_) => "it has logged in already",
        None => "the store has no users; add one with \"lastword user add\"",
    };
    warn(format_args!("a client at {} cannot use SASL: {reason}", cx.session.client_ip));
    Code::ILLEGAL_SASL_STATE.error(reason)
}

pub fn describe(
    cx: &RequestContext,
    request: DescribeUserScramCredentialsRequest,
) -> DescribeUserScramCredentialsResponse {
    let all = match cx.broker.service.users.list().map_err(ApiError::from) {
        Ok(list) => BTreeMap::from_iter(list.users.into_iter().map(|it| (it.user, it.credentials))),
        Err(error) => {
            let (error_code, error_message) = (error.code, Some(error.message));
            return DescribeUserScramCredentialsResponse {
                error_code,
                error_message,
                ..Default::default()
            };
        }
    };
    let named = Vec::from_iter(request.users.into_iter().flatten().map(|it| it.name));
    let duplicates = Duplicates::new("a user", named.iter().cloned());
    let names = if named.is_empty() {
        all.keys().cloned().collect()
    } else {
        distinct(named, String::clone)
    };
    let info = |it: &CredentialSummary| CredentialInfo {
        mechanism: code_of(&MECHANISMS, it.mechanism),
        iterations: it.iterations as i32,
    };
    let describe = |user: String| {
        let unknown = || Code::RESOURCE_NOT_FOUND.error("there is no such user");
        match once(&duplicates, &user).and_then(|()| all.get(&user).ok_or_else(unknown)) {
            Ok(found) => DescribedUser {
                user,
                credential_infos: found.iter().map(info).collect(),
                ..Default::default()
            },
            Err(it) => DescribedUser {
                user,
                error_code: it.code,
                error_message: Some(it.message),
                ..Default::default()
            },
        }
    };
    let results = names.into_iter().map(describe).collect();
    DescribeUserScramCredentialsResponse { results, ..Default::default() }
}

pub fn alter(
    broker: &Broker,
    request: AlterUserScramCredentialsRequest,
) -> AlterUserScramCredentialsResponse {
    let users = &broker.service.users;
    let allowed = users.check_may_change().map_err(ApiError::from);
    let removals = request
        .deletions
        .into_iter()
        .map(|it| (it.name, mechanism(it.mechanism).map(CredentialChange::Remove)));
    let settings = request.upsertions.into_iter().map(|it| {
        let change = allowed.clone().and_then(|()| verifier(&it)).map(CredentialChange::Set);
        (it.name, change)
    });
    let changes = Vec::from_iter(removals.chain(settings));
    let duplicates = Duplicates::new("a user", changes.iter().map(|it| it.0.clone()));
    let results = distinct(changes, |it| it.0.clone()).into_iter().map(|(user, change)| {
        let change = allowed.clone().and_then(|()| once(&duplicates, &user)).and(change);
        match change.and_then(|it| users.change_credential(&user, it).map_err(explain)) {
            Ok(()) => AlteredUser { user, ..Default::default() },
            Err(it) => AlteredUser { user, error_code: it.code, error_message: Some(it.message) },
        }
    });
    AlterUserScramCredentialsResponse { results: results.collect(), ..Default::default() }
}

fn once(duplicates: &Duplicates<String>, user: &String) -> ApiResult {
    duplicates.check(user).map_err(|error| Code::DUPLICATE_RESOURCE.error(error.message))
}

fn mechanism(code: i8) -> ApiResult<Mechanism> {
    let unknown = || {
        Code::UNSUPPORTED_SASL_MECHANISM.error("the mechanism is neither SCRAM-SHA-256 nor -512")
    };
    MECHANISMS.iter().find(|it| it.1 == code).map(|it| it.0).ok_or_else(unknown)
}

fn verifier(it: &CredentialUpsertion) -> ApiResult<Verifier> {
    let (mechanism, iterations) = (mechanism(it.mechanism)?, it.iterations.cast_unsigned());
    Verifier::of_salted_password(mechanism, iterations, &it.salt, &it.salted_password)
        .map_err(explain)
}

fn explain(error: Error) -> ApiError {
    match &error {
        Error::Refused(it) if it.kind == ErrorKind::NotFound => {
            Code::RESOURCE_NOT_FOUND.error(error)
        }
        Error::Refused(_) => Code::UNACCEPTABLE_CREDENTIAL.error(error),
        _ => error.into(),
    }
}
