//! The ways to run a handler, which differ in where the response's memory comes from.

use std::future::ready;
use std::pin::Pin;
use std::sync::Arc;

use bytes::Bytes;

use crate::server::kafka::protocol::{RequestHeader, codec::Wire};
use crate::server::kafka::{Broker, errors::Disconnect};
use crate::server::memory::Reservation;

/// Resolves to the frame of a response, which is empty for a produce with `acks=0`.
pub type Reply = Pin<Box<dyn Future<Output = Result<Bytes, Disconnect>> + Send>>;

pub struct RequestContext {
    pub broker: Arc<Broker>,
    pub header: RequestHeader,
    /// For the decoded request, and for a response with an entry for each of the request's.
    pub memory: Reservation,
}

impl RequestContext {
    pub fn respond(self, body: &dyn Wire) -> Bytes {
        self.memory.attach(self.header.encode_response(body))
    }

    pub fn ready(self, body: &dyn Wire) -> Reply {
        Box::pin(ready(Ok(self.respond(body))))
    }

    /// Runs a handler that blocks.
    pub fn blocking<R: Send + 'static, A: Wire>(
        self,
        request: R,
        handler: impl FnOnce(&Broker, R) -> A + Send + 'static,
    ) -> Reply {
        let broker = Arc::clone(&self.broker);
        let work = move |broker: &Broker| self.respond(&handler(broker, request));
        Box::pin(async move { Ok(broker.blocking(work).await) })
    }

    /// Runs a handler that blocks, and whose response may be far larger than its request. The
    /// handler runs again if there was no memory for the response.
    pub fn listing<R: Clone + Send + Sync + 'static, A: Wire>(
        self,
        request: R,
        handler: impl FnOnce(&Broker, R) -> A + Clone + Send + Sync + 'static,
    ) -> Reply {
        Box::pin(async move {
            let build = || async {
                let _permit = self.broker.listings.acquire().await;
                let (header, request, run) =
                    (self.header.clone(), request.clone(), handler.clone());
                self.broker.blocking(move |it| header.encode_response(&run(it, request))).await
            };
            Ok(self.broker.memory.working.build_buffer(build).await)
        })
    }

    /// Runs a handler that may wait for the other members of a group. The request's memory is
    /// released first, because what the handler keeps is charged to the group.
    pub fn rebalance<A: Wire + Send + Sync>(
        self,
        handler: impl Future<Output = A> + Send + 'static,
    ) -> Reply {
        let Self { broker, header, .. } = self;
        Box::pin(async move {
            let response = handler.await;
            let encode = || ready(header.encode_response(&response));
            Ok(broker.memory.working.build_buffer(encode).await)
        })
    }
}
