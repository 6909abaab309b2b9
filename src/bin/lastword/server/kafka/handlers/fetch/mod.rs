//! Fetch, with long polling and sessions.
//!
//! The store leaves out markers, and under `read_committed` aborted messages too. So a response
//! names no aborted transactions, and its records belong to none. Replicas do not use it, so a
//! request that claims to be from one is served as any consumer's is.

mod partition;
mod pending;
mod session;
mod session_cache;

use std::time::Instant;

use super::{RequestContext, Response, brokers};
use crate::server::kafka::protocol::*;
use session::FetchSession;
pub use session_cache::{SessionCache, SessionSlot};

pub async fn fetch(mut cx: RequestContext, mut request: FetchRequest) -> Response {
    let version = cx.header.version;
    let held = match cx.broker.fetch_sessions.begin(
        &cx.session.fetch,
        &request,
        version,
        Instant::now(),
    ) {
        Ok(held) => held,
        Err(error_code) => return cx.respond(&FetchResponse { error_code, ..Default::default() }),
    };
    if let Some(held) = &held {
        expand(&mut cx, &mut request, &held.session).await;
    }
    let pending = pending::read(&cx.broker, request, version).await;
    let (topics, memory) = pending.finish(&cx.broker).await;
    let mut response = FetchResponse { topics, ..Default::default() };
    if let Some(mut held) = held {
        held.session.keep_changes(&mut response.topics);
        response.session_id = held.session.id;
        cx.broker.fetch_sessions.end(&cx.session.fetch, held, Instant::now());
    }
    let leaders = response.topics.iter().flat_map(|it| &it.partitions).map(|it| &it.current_leader);
    response.node_endpoints = brokers::endpoints(&cx.broker.service, &cx.session.address, leaders);
    let frame = cx.header.encode_response(&response);
    Ok(cx.memory.attach(memory.attach(frame)))
}

/// Turns a request into the full one that its session stands for, with the memory for that.
async fn expand(cx: &mut RequestContext, request: &mut FetchRequest, session: &FetchSession) {
    (request.topics, request.forgotten_topics, request.rack_id) = Default::default();
    let footprint = session.footprint() + codec::footprint(0, cx.header.client_id.len());
    if footprint > cx.memory.bytes() {
        // Only a request that holds none of the pool may wait for it.
        cx.memory.shrink_to(0);
        cx.memory = cx.broker.memory.decoded.reserve(footprint).await;
    }
    request.topics = session.topics();
}

/// A negative limit counts as zero.
fn to_usize(amount: i32) -> usize {
    usize::try_from(amount).unwrap_or(0)
}
