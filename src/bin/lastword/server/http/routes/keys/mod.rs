//! One key: get, put, delete and history; and ranges of keys.

mod read;
mod write;

use axum::http::{HeaderValue, header};
use axum::response::Response;
use utoipa_axum::routes;

use super::Caller;
use crate::model::ETag;
use crate::server::http::openapi::{Described, also_by_post, with_any_key};
use read::*;
use write::*;

pub fn routes() -> Described {
    Described::new()
        .merge(with_any_key(routes!(get_key, put_key, delete_key)))
        .merge(with_any_key(routes!(get_history)))
        .routes(also_by_post(routes!(list_keys), list_keys))
        .routes(also_by_post(routes!(look_up), look_up))
        .routes(also_by_post(routes!(look_up_history), look_up_history))
}

fn with_etag(mut response: Response, etag: ETag) -> Response {
    response
        .headers_mut()
        .extend(HeaderValue::try_from(etag.to_string()).map(|it| (header::ETAG, it)));
    response
}
