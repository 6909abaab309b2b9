//! The ways to answer a request, which differ in where the response's memory comes from.

use std::sync::Arc;

use bytes::Bytes;

use super::{Broker, Reply};
use crate::server::memory::Reservation;
use crate::server::wire::Header;
use crate::server::wire::codec::Wire;

/// A request that is yet to be answered, without its body.
pub struct Call {
    pub broker: Arc<Broker>,
    pub header: Header,
    /// For the decoded request, and for a response with an entry for each of the request's.
    pub memory: Reservation,
}

impl Call {
    pub fn respond(self, body: &dyn Wire) -> Bytes {
        self.memory.attach(self.header.respond(body))
    }

    pub fn ready(self, body: &dyn Wire) -> Reply {
        Box::pin(std::future::ready(Ok(self.respond(body))))
    }

    /// The reply of a handler that blocks.
    pub fn blocking<R: Send + 'static, A: Wire>(
        self,
        request: R,
        handler: impl FnOnce(&Broker, R) -> A + Send + 'static,
    ) -> Reply {
        let broker = Arc::clone(&self.broker);
        let work = move |broker: &Broker| self.respond(&handler(broker, request));
        Box::pin(async move { Ok(broker.blocking(work).await) })
    }

    /// The same, where a small request can have a large response. The handler runs again if there
    /// was no memory for that.
    pub fn listing<R: Clone + Send + Sync + 'static, A: Wire>(
        self,
        request: R,
        handler: impl Fn(&Broker, R) -> A + Copy + Send + Sync + 'static,
    ) -> Reply {
        Box::pin(async move {
            let build = || async {
                let _turn = self.broker.listings.acquire().await;
                let (header, request) = (self.header.clone(), request.clone());
                self.broker.blocking(move |broker| header.respond(&handler(broker, request))).await
            };
            Ok(self.broker.memory.working.fit(build).await)
        })
    }
}
