//! One connection to a server, and how long it may be reused.
//!
//! A change that crossed the server's closing of an idle connection would have an unknown outcome.
//! So a connection is given up well before the time that the server states in `Keep-Alive`.

use std::io;
use std::time::{Duration, Instant};

use bytes::Bytes;
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::client::conn::{TrySendError, http1};
use hyper::{HeaderMap, Response};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};

type Request = hyper::Request<Full<Bytes>>;

/// How long a new connection may wait for its first request. The server has stated no time yet.
const MAX_UNUSED: Duration = Duration::from_millis(100);
/// The most for one that has had an answer, since a proxy may have a timeout that it does not state.
const MAX_IDLE: Duration = Duration::from_secs(5);

pub struct Connection {
    sender: http1::SendRequest<Full<Bytes>>,
    reusable_until: Instant,
}

impl Connection {
    pub async fn open(
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    ) -> io::Result<Self> {
        let (sender, driver) =
            http1::handshake(TokioIo::new(stream)).await.map_err(io::Error::other)?;
        tokio::spawn(driver);
        Ok(Self { sender, reusable_until: Instant::now() + MAX_UNUSED })
    }

    pub async fn is_reusable(&mut self) -> bool {
        self.sender.ready().await.is_ok() && Instant::now() < self.reusable_until
    }

    pub async fn send(
        &mut self,
        request: Request,
    ) -> Result<Response<Incoming>, TrySendError<Request>> {
        // The server's timer starts once it has written the response, however late that is read.
        let sent = Instant::now();
        let response = self.sender.try_send_request(request).await?;
        let stated = idle_timeout(response.headers());
        self.reusable_until = sent + stated.map_or(MAX_IDLE, |it| MAX_IDLE.min(it / 2));
        Ok(response)
    }
}

fn idle_timeout(headers: &HeaderMap) -> Option<Duration> {
    let mut parameters = headers.get("keep-alive")?.to_str().ok()?.split(',');
    let seconds = parameters.find_map(|it| it.trim().strip_prefix("timeout="))?;
    seconds.parse().ok().map(Duration::from_secs)
}
