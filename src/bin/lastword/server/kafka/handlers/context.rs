//! What a handler is given, and the ways to run one, which differ in who pays for the response.

use std::future::ready;
use std::net::IpAddr;
use std::pin::Pin;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;

use super::{fetch::SessionSlot, produce::Retries};
use crate::server::kafka::protocol::{RequestHeader, codec::Wire};
use crate::server::kafka::{Broker, brokers::Brokers, errors::Disconnect};
use crate::server::{config::Address, memory::Reservation};

/// The frame of a response, which is empty for a produce with `acks=0`.
pub type Response = Result<Bytes, Disconnect>;
pub type Reply = Pin<Box<dyn Future<Output = Response> + Send>>;

/// What the handlers know about one connection.
pub struct Session {
    pub client_ip: IpAddr,
    /// The address that this client is told to use for the broker.
    pub address: Address,
    pub retries: Mutex<Retries>,
    pub fetch: SessionSlot,
}

impl Session {
    pub fn new(client_ip: IpAddr, address: Address) -> Self {
        Self { client_ip, address, retries: Mutex::default(), fetch: SessionSlot::default() }
    }
}

pub struct RequestContext {
    pub broker: Arc<Broker>,
    pub session: Arc<Session>,
    pub header: RequestHeader,
    /// Covers the decoded request, and a response that has an entry for each of the request's.
    pub memory: Reservation,
}

impl RequestContext {
    pub fn brokers(&self) -> Brokers {
        Brokers::of(&self.broker.service, &self.session.address)
    }

    pub fn respond(self, body: &dyn Wire) -> Response {
        Ok(self.memory.attach(self.header.encode_response(body)))
    }

    /// Responds with a body that may be far larger than the request, and waits for memory for it.
    pub async fn respond_large(self, body: impl Wire + Sync) -> Response {
        let encode = || ready(self.header.encode_response(&body));
        let (frame, memory) = self.broker.memory.working.build(encode, Vec::len).await;
        Ok(memory.attach(frame))
    }

    /// Runs a handler that neither blocks nor waits.
    pub fn ready<R, A: Wire>(self, request: R, handler: fn(&Self, R) -> A) -> Reply {
        let response = handler(&self, request);
        Box::pin(ready(self.respond(&response)))
    }

    /// Runs a handler that blocks.
    pub fn blocking<R: Send + 'static, A: Wire>(
        self,
        request: R,
        handler: impl FnOnce(&Broker, R) -> A + Send + 'static,
    ) -> Reply {
        let broker = Arc::clone(&self.broker);
        Box::pin(async move { broker.blocking(|it| self.respond(&handler(it, request))).await })
    }

    /// Runs a handler that blocks, and whose codes depend on the request's version.
    pub fn versioned<R: Send + 'static, A: Wire + 'static>(
        self,
        request: R,
        handler: fn(&Broker, R, i16) -> A,
    ) -> Reply {
        let version = self.header.version;
        self.blocking(request, move |broker, request| handler(broker, request, version))
    }

    /// Runs a handler that blocks, and whose response may be far larger than its request. The
    /// handler runs again if there was no memory for the response.
    pub fn listing<R: Clone + Send + Sync + 'static, A: Wire + 'static>(
        self,
        request: R,
        handler: fn(&Self, R) -> A,
    ) -> Reply {
        let (broker, cx) = (Arc::clone(&self.broker), Arc::new(self));
        Box::pin(async move {
            let encode = || async {
                let _permit = broker.listings.acquire().await;
                let (cx, request) = (Arc::clone(&cx), request.clone());
                broker.blocking(move |_| cx.header.encode_response(&handler(&cx, request))).await
            };
            let (frame, memory) = broker.memory.working.build(encode, Vec::len).await;
            Ok(memory.attach(frame))
        })
    }
}
