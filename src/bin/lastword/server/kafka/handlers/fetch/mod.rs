//! Fetch, with long polling.
//!
//! The store leaves out markers, and under `read_committed` aborted messages too. So a response
//! names no aborted transactions, and its records belong to none. There are no replicas, so a
//! request that claims to be from one is served as any consumer's is.

mod partition;
mod pending;

use super::{RequestContext, Response};
use crate::server::kafka::protocol::*;

pub async fn fetch(cx: RequestContext, request: FetchRequest) -> Response {
    // No session is ever granted, which clients take to mean that they must name every partition.
    if !matches!(request.session_epoch, -1 | 0) {
        let error_code = Code::FETCH_SESSION_ID_NOT_FOUND;
        return cx.respond(&FetchResponse { error_code, ..Default::default() });
    }
    let pending = pending::read(&cx.broker, request, cx.header.version).await;
    let (topics, memory) = pending.finish(&cx.broker).await;
    let frame = cx.header.encode_response(&FetchResponse { topics, ..Default::default() });
    Ok(cx.memory.attach(memory.attach(frame)))
}

/// A negative limit counts as zero.
fn to_usize(amount: i32) -> usize {
    usize::try_from(amount).unwrap_or(0)
}
