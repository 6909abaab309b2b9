//! Paths, parameters and headers as types. Each refuses what it cannot read with a [`Problem`].

use std::borrow::Cow;
use std::fmt::Display;

use axum::extract::{FromRequest, FromRequestParts, Request};
use axum::http::request::Parts;
use axum::http::{HeaderMap, HeaderName, Method, Uri, header};
use lastword::ErrorKind;
use percent_encoding::{percent_decode, percent_decode_str};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::{Result, body};
use crate::model::{ETags, Precondition, Problem};

/// The index of the name in `/v1/topics/NAME/keys/KEY`, and that of the queue or the key.
const NAME: usize = 3;
const ITEM: usize = 5;
/// That of the node in `/v1/cluster/nodes/NODE`.
const NODE: usize = 4;

/// The router's own parameters must be UTF-8, and a key need not be.
fn segment(uri: &Uri, index: usize) -> Cow<'_, [u8]> {
    percent_decode_str(uri.path().split('/').nth(index).unwrap_or_default()).into()
}

macro_rules! extractor {
    ($type:ty, |$parts:ident| $extract:expr) => {
        impl<S: Sync> FromRequestParts<S> for $type {
            type Rejection = Problem;

            async fn from_request_parts($parts: &mut Parts, _: &S) -> Result<Self> {
                $extract
            }
        }
    };
}

/// The topic, the consumer or the user in the path.
pub struct Name(pub String);
extractor!(Name, |parts| name(&parts.uri).map(Self));

fn name(uri: &Uri) -> Result<String> {
    String::from_utf8(segment(uri, NAME).into())
        .map_err(|_| Problem::invalid("the name in the path is not UTF-8"))
}

pub struct QueueNumber(pub u32);
extractor!(QueueNumber, |parts| number(&parts.uri, ITEM, "a queue").map(Self));

pub struct NodeNumber(pub u32);
extractor!(NodeNumber, |parts| number(&parts.uri, NODE, "a node").map(Self));

fn number(uri: &Uri, index: usize, what: &str) -> Result<u32> {
    let number = str::from_utf8(&segment(uri, index)).ok().and_then(|it| it.parse().ok());
    number.ok_or_else(|| Problem::invalid(format_args!("{what} is a number from 0 to 4294967295")))
}

/// The rest of the path, slashes included.
pub struct Key(pub Vec<u8>);
extractor!(Key, |parts| {
    let rest = parts.uri.path().splitn(ITEM + 1, '/').nth(ITEM).unwrap_or_default();
    Ok(Self(percent_decode_str(rest).collect()))
});

#[derive(Deserialize, utoipa::IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct GroupParams {
    /// Replaces the name in the path, for one that cannot stand there: empty, `.` or `..`.
    name: Option<String>,
}

pub struct GroupName(pub String);
extractor!(GroupName, |parts| {
    let GroupParams { name: given } =
        parse_query(parts.uri.query().unwrap_or_default().as_bytes())?;
    given.map_or_else(|| name(&parts.uri), Ok).map(Self)
});

extractor!(Precondition, |parts| {
    let if_match = etags(&parts.headers, header::IF_MATCH)?;
    Ok(Self { if_match, if_none_match: etags(&parts.headers, header::IF_NONE_MATCH)? })
});

fn etags(headers: &HeaderMap, name: HeaderName) -> Result<Option<ETags>> {
    if !headers.contains_key(&name) {
        return Ok(None);
    }
    let values = headers.get_all(&name).into_iter().map(|value| value.to_str().unwrap_or_default());
    let items = Vec::from_iter(
        values.flat_map(|it| it.split(',')).map(str::trim).filter(|it| !it.is_empty()),
    );
    // Only `If-None-Match` compares weakly.
    let weak = if name == header::IF_NONE_MATCH { "W/" } else { "" };
    match items[..] {
        [] => Err(Problem::invalid(format_args!("{name} needs an ETag, or *"))),
        // Taken for an ETag, a star in quotes would make a write under `If-None-Match` unconditional.
        _ if items.iter().any(|it| it.trim_matches('"') == "*") => Ok(Some(ETags::Any)),
        _ => {
            let own =
                items.iter().filter_map(|it| it.strip_prefix(weak).unwrap_or(it).parse().ok());
            Ok(Some(ETags::OneOf(own.collect())))
        }
    }
}

/// The parameters of the query.
pub struct Query<T>(pub T);

impl<T: DeserializeOwned, S: Sync> FromRequestParts<S> for Query<T> {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        parse_query(parts.uri.query().unwrap_or_default().as_bytes()).map(Self)
    }
}

/// For a request that takes no parameters, so that one such as `?dry_run=true` is not ignored.
pub struct NoQuery;
extractor!(NoQuery, |parts| match parts.uri.query().unwrap_or_default() {
    "" => Ok(Self),
    _ => Err(Problem::invalid("this request takes no parameters in its query")),
});

/// The parameters of the query, and under POST those of the body too, where there is more room.
pub struct Form<T>(pub T);

impl<T: DeserializeOwned> FromRequest<()> for Form<T> {
    type Rejection = Problem;

    async fn from_request(request: Request, (): &()) -> Result<Self> {
        let query = request.uri().query().unwrap_or_default().as_bytes().to_vec();
        if request.method() != Method::POST {
            return parse_query(&query).map(Self);
        }
        let body = body::read_parameters(request).await?;
        let parts = Vec::from_iter([&query[..], &body].into_iter().filter(|it| !it.is_empty()));
        parse_query(&parts.join(&b'&')).map(Self)
    }
}

fn parse_query<T: DeserializeOwned>(query: &[u8]) -> Result<T> {
    check_parameters(query)?;
    let bad = |cause: &dyn Display| Problem::invalid(format_args!("bad parameter: {cause}"));
    let flat = serde_qs::Config::new().max_depth(0);
    let parser = serde_qs::Deserializer::with_config(flat, query).map_err(|error| bad(&error))?;
    serde_path_to_error::deserialize(parser).map_err(|error| bad(&error))
}

/// Refuses what the parser would let pass. That takes a bare name for no parameter, an empty flag
/// for true, and the last of several values.
fn check_parameters(query: &[u8]) -> Result<()> {
    const MAY_BE_EMPTY: [&str; 9] =
        ["key", "prefix", "after", "before", "tag", "topic", "group", "name", "last_event_id"];
    /// No route takes nearly as many, and each would take far more memory than its bytes.
    const MAX_PARAMETERS: usize = 64;
    /// A request keeps its parameters with no reservation. This is twice the longest key.
    const MAX_VALUE_BYTES: usize = 128 << 10;
    /// These grow with the topic's queues, and count towards their stream.
    const POSITIONS: [&str; 2] = ["checkpoint", "last_event_id"];

    if memchr::memchr_iter(b'&', query).nth(MAX_PARAMETERS).is_some() {
        return Err(Problem::invalid("there are too many parameters"));
    }
    let mut all = Vec::new();
    for pair in query.split(|byte| *byte == b'&').filter(|pair| !pair.is_empty()) {
        let mut parts = pair.splitn(2, |byte| *byte == b'=');
        let name = percent_decode(parts.next().unwrap_or_default()).decode_utf8_lossy();
        let Some(value) =
            parts.next().filter(|it| !it.is_empty() || MAY_BE_EMPTY.contains(&&*name))
        else {
            let text = format_args!("bad parameter: {name} has no value; write {name}=VALUE");
            return Err(Problem::invalid(text));
        };
        if all.contains(&name) {
            return Err(Problem::invalid(format_args!("bad parameter: {name} is given twice")));
        }
        if percent_decode(value).nth(MAX_VALUE_BYTES).is_some() && !POSITIONS.contains(&&*name) {
            let text = format_args!("bad parameter: {name} is over {MAX_VALUE_BYTES} bytes");
            return Err(Problem::new(ErrorKind::TooLarge, text));
        }
        all.push(name);
    }
    Ok(())
}

/// A body of JSON, whatever its declared type, since `curl -d` declares a form. None means `{}`.
pub struct Json<T>(pub T);

impl<T: DeserializeOwned> FromRequest<()> for Json<T> {
    type Rejection = Problem;

    async fn from_request(request: Request, (): &()) -> Result<Self> {
        let body = body::read_settings(request).await?;
        let text = crate::import::request::text(&body)?;
        let text = Some(text.trim()).filter(|text| !["", "null"].contains(text)).unwrap_or("{}");
        if !text.starts_with('{') {
            return Err(Problem::invalid("the body must be a JSON object"));
        }
        let bad = |cause: &dyn Display| Problem::invalid(format_args!("bad body: {cause}"));
        let mut parser = serde_json::Deserializer::from_str(text);
        let parsed = serde_path_to_error::deserialize(&mut parser).map_err(|error| bad(&error))?;
        parser.end().map(|()| Self(parsed)).map_err(|error| bad(&error))
    }
}
