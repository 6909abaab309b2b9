//! Reads the bodies of requests, within the memory budget.

use std::pin::pin;
use std::sync::Arc;

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::Request;
use axum::http::{StatusCode, header};
use http_body_util::BodyExt;
use lastword::ErrorKind;
use tokio::time::timeout;

use super::app::SMALL_BYTES;
use super::{App, Result};
use crate::model::{Kind, Problem};
use crate::server::memory::chunk_bytes;

/// Enough for a checkpoint of the most queues that a topic can have.
const MAX_PARAMETER_BYTES: usize = 4 << 20;
/// Parsed, a body of settings takes many times its size, and no memory is reserved for that.
const MAX_SETTINGS_BYTES: usize = 16 << 10;
/// Enough for the largest message that a topic can take, however JSON spells it.
const MAX_OPERATOR_BYTES: usize = 400 << 20;

/// Marks a request from the store's own socket, to which `--max-request-bytes` does not apply.
#[derive(Clone, Copy)]
pub struct FromOperator;

/// For a value or messages.
pub async fn read_data(app: &App, request: Request) -> Result<Bytes> {
    match request.extensions().get() {
        Some(FromOperator) => read(request, MAX_OPERATOR_BYTES, "").await,
        None => read(request, app.config.max_request_bytes, " (--max-request-bytes)").await,
    }
}

pub async fn read_parameters(request: Request) -> Result<Bytes> {
    read(request, MAX_PARAMETER_BYTES, "").await
}

pub async fn read_settings(request: Request) -> Result<Bytes> {
    read(request, MAX_SETTINGS_BYTES, "").await
}

async fn read(request: Request, limit: usize, limit_name: &str) -> Result<Bytes> {
    let no_caller = || Problem::new(Kind::Unauthenticated, "a request with no user has no body");
    let app = request.extensions().get::<Arc<App>>().cloned().ok_or_else(no_caller)?;
    if request.headers().get(header::CONTENT_ENCODING).is_some_and(|it| it != "identity") {
        let problem =
            Problem::invalid("the body has a Content-Encoding; send it as it is to be stored");
        return Err(problem.with_status(StatusCode::UNSUPPORTED_MEDIA_TYPE));
    }
    let too_large = || {
        Problem::new(
            ErrorKind::TooLarge,
            format_args!("the body is over the limit of {limit} bytes{limit_name}"),
        )
    };
    let mut body = request.into_body();
    let declared = body.size_hint().exact().map(|size| usize::try_from(size).unwrap_or(usize::MAX));
    if declared.is_some_and(|size| size > limit) {
        return Err(too_large());
    }
    let read = async {
        // Most bodies are small, and so hold no memory of the budget while a client sends them.
        let mut bytes = Vec::new();
        if !fill(&mut body, &mut bytes, SMALL_BYTES.min(limit)).await? {
            return Ok(bytes.into());
        }
        let size = declared.unwrap_or(limit);
        let reservation = app.memory.received.reserve(size).await;
        bytes.reserve_exact(declared.unwrap_or(0).saturating_sub(bytes.len()));
        while bytes.len() <= limit {
            let chunk_end = limit.min(bytes.len() + chunk_bytes(size));
            let has_more = tokio::select! {
                biased;
                has_more = fill(&mut body, &mut bytes, chunk_end) => has_more?,
                () = app.memory.sender_stalled() => {
                    return Err(too_slow("others wait for its memory (--max-memory-bytes)"));
                }
            };
            if !has_more {
                bytes.shrink_to_fit();
                return Ok(reservation.attach(bytes));
            }
        }
        Err(too_large())
    };
    let read = timeout(app.config.idle_timeout, pin!(read)).await;
    read.unwrap_or_else(|_| Err(too_slow("its time is up (--idle-timeout)")))
}

/// Reads until `bytes` is longer than `length`. Returns false if the body ends before that.
async fn fill(body: &mut Body, bytes: &mut Vec<u8>, length: usize) -> Result<bool> {
    while bytes.len() <= length {
        let Some(frame) = body.frame().await else { return Ok(false) };
        let frame = frame
            .map_err(|error| Problem::invalid(format_args!("the body breaks off: {error}")))?;
        bytes.extend_from_slice(frame.data_ref().map_or(&[], |data| data));
    }
    Ok(true)
}

pub fn too_slow(cause: &str) -> Problem {
    let problem = Problem::new(
        ErrorKind::Interrupted,
        format_args!("the request came too slowly, and {cause}"),
    );
    problem.with_status(StatusCode::REQUEST_TIMEOUT)
}
