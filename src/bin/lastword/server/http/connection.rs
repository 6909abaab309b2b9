//! One client's connection: its timeouts, and the limit on the size of its headers.

use std::convert::Infallible;
use std::io::{self, IoSlice};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::time::{sleep, timeout};

use super::app::{PROBLEM, json_line};
use super::router::{MAX_HEAD_BYTES_BEFORE_LOGIN, Routes, SAFETY_HEADERS, head_too_large};
use super::{App, body, routes::health};
use crate::model::{Kind, Problem};
use crate::server::{NODE_DRAIN_TIMEOUT, log::warn, memory::MIN_CHUNK_BYTES};

/// How long the requests in flight have to finish at shutdown, or when a login has ended.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);
/// How long input is discarded after the last response. Closing a socket with unread input resets
/// it, and a client that is still sending would never see why it was refused.
const LINGER: Duration = Duration::from_secs(2);

/// `idle_timeout` limits the wait for a request, and for the client to take a part of a response.
pub async fn serve(
    app: &Arc<App>,
    routes: Routes,
    stream: impl AsyncRead + AsyncWrite + Send + Unpin,
    idle_timeout: Option<Duration>,
) {
    let has_request = Arc::new(AtomicBool::new(false));
    let max_head_bytes = routes.max_head_bytes();
    let service = service_fn(|request| {
        has_request.store(true, Relaxed);
        routes.call(request)
    });
    let mut stream = Monitored {
        stream,
        app: Arc::clone(app),
        idle_timeout,
        stall: None,
        progress: 0,
        is_mid_request: false,
        has_request: Arc::clone(&has_request),
        withheld: None,
    };
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(idle_timeout).title_case_headers(true);
    // Vectored writes keep each chunk, and so its reservation, until it is written. The slack lets
    // the router, which can say more, refuse most heads that are too long.
    http.writev(true).max_buf_size(max_head_bytes + max_head_bytes / 2);
    let outcome = {
        let mut connection = pin!(http.serve_connection(TokioIo::new(&mut stream), service));
        let is_node = app.service.writer.is_replicated();
        let at_shutdown = if is_node { NODE_DRAIN_TIMEOUT } else { DRAIN_TIMEOUT };
        // In a set, these are polled only when they wake, and not for each request.
        let mut ending = FuturesUnordered::from_iter([
            app.stopping().map(|()| at_shutdown).left_future(),
            routes.logged_out().map(|()| DRAIN_TIMEOUT).right_future(),
        ]);
        tokio::select! {
            outcome = &mut connection => outcome,
            Some(drain_timeout) = ending.next() => {
                connection.as_mut().graceful_shutdown();
                _ = timeout(drain_timeout, connection).await;
                return;
            }
        }
    };
    let closed = async {
        match (outcome, stream.withheld) {
            (Err(error), Some(status)) => {
                refuse(stream.stream, unreadable(status, &error, max_head_bytes)).await
            }
            (Err(error), _) if error.is_timeout() && stream.is_mid_request => {
                refuse(stream.stream, body::too_slow("its time is up (--idle-timeout)")).await;
            }
            (Err(error), _) if error.is_timeout() => {}
            _ => linger(stream.stream).await,
        }
    };
    tokio::select! {
        () = closed => {}
        () = app.stopping() => {}
    }
}

fn unreadable(status: StatusCode, error: &hyper::Error, max_head_bytes: usize) -> Problem {
    match status {
        StatusCode::BAD_REQUEST => Problem::invalid(format_args!("this is not HTTP/1.1: {error}")),
        _ => head_too_large(status, max_head_bytes),
    }
}

/// Answers a connection whose request is not read, and closes it.
pub async fn refuse(mut stream: impl AsyncRead + AsyncWrite + Unpin, problem: Problem) {
    let (status, body) =
        (StatusCode::from_u16(problem.status).unwrap_or_default(), json_line(&problem));
    let retry = (status == StatusCode::SERVICE_UNAVAILABLE).then_some((header::RETRY_AFTER, "1"));
    let headers = [(header::CONTENT_TYPE, PROBLEM), (header::CONNECTION, "close")];
    let headers = headers.into_iter().chain(retry).chain(SAFETY_HEADERS);
    let headers = String::from_iter(headers.map(|(name, value)| format!("{name}: {value}\r\n")));
    let head = format!("HTTP/1.1 {status}\r\n{headers}content-length: {}\r\n\r\n", body.len());
    _ = timeout(LINGER, stream.write_all(&[head.as_bytes(), &body].concat())).await;
    linger(stream).await;
}

/// Answers one request for a server that cannot serve yet, and is alive all the same.
pub async fn answer_unready(mut stream: impl AsyncRead + AsyncWrite + Unpin, reason: &'static str) {
    let answer = service_fn(async |request: hyper::Request<hyper::body::Incoming>| {
        let response = match request.uri().path() {
            "/healthz" => health().await,
            _ => Problem::new(Kind::Unavailable, reason).into_response(),
        };
        Ok::<_, Infallible>((SAFETY_HEADERS, response).into_response())
    });
    let mut http = http1::Builder::new();
    http.keep_alive(false).title_case_headers(true).max_buf_size(MAX_HEAD_BYTES_BEFORE_LOGIN);
    _ = http.serve_connection(TokioIo::new(&mut stream), answer).await;
    linger(stream).await;
}

async fn linger(mut stream: impl AsyncRead + AsyncWrite + Unpin) {
    let discard = async {
        stream.shutdown().await?;
        tokio::io::copy(&mut stream, &mut tokio::io::sink()).await
    };
    _ = timeout(LINGER, discard).await;
}

/// A stream whose writes fail when its client is too slow to take them.
struct Monitored<S> {
    stream: S,
    app: Arc<App>,
    idle_timeout: Option<Duration>,
    /// From a write that had to wait until a chunk's worth is written. It gives the cause.
    stall: Option<BoxFuture<'static, &'static str>>,
    progress: usize,
    /// Whether anything was read since the last write.
    is_mid_request: bool,
    /// Until the routes have had a request, all that hyper can write is a refusal with no body.
    has_request: Arc<AtomicBool>,
    /// The status of that refusal, which is kept back so that one with a reason can be sent.
    withheld: Option<StatusCode>,
}

async fn stall(app: Arc<App>, idle_timeout: Option<Duration>) -> &'static str {
    tokio::select! {
        () = app.memory.reader_stalled() => "others wait for its memory (--max-memory-bytes)",
        () = sleep(idle_timeout.unwrap_or(Duration::MAX)) => "its time is up (--idle-timeout)",
    }
}

impl<S> Monitored<S> {
    /// For a write that has to wait. It fails once the client has been too slow.
    fn poll_stall<T>(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<T>> {
        let begin = || Box::pin(stall(Arc::clone(&self.app), self.idle_timeout)) as _;
        let cause = ready!(self.stall.get_or_insert_with(begin).as_mut().poll(cx));
        self.stall = None;
        self.app.metrics.connections_dropped.inc();
        warn(format_args!(
            "closed an HTTP connection: it was too slow to take a response, and {cause}"
        ));
        Poll::Ready(Err(io::ErrorKind::TimedOut.into()))
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Monitored<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let read = Pin::new(&mut self.stream).poll_read(cx, buffer);
        self.is_mid_request |= read.is_ready();
        read
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Monitored<S> {
    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let this = self.get_mut();
        this.is_mid_request = false;
        if !this.has_request.load(Relaxed) {
            let status = parts.first().and_then(|head| head.split(|it| *it == b' ').nth(1));
            this.withheld = status.and_then(|status| StatusCode::from_bytes(status).ok());
            if this.withheld.is_some() {
                return Poll::Ready(Ok(parts.iter().map(|part| part.len()).sum()));
            }
        }
        if let Poll::Ready(written) = Pin::new(&mut this.stream).poll_write_vectored(cx, parts) {
            this.progress += written.as_ref().unwrap_or(&0);
            if this.progress >= MIN_CHUNK_BYTES {
                (this.stall, this.progress) = (None, 0);
            }
            return Poll::Ready(written);
        }
        this.poll_stall(cx)
    }

    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    /// The connection flushes once it has written all that it had. TLS may still hold some of it.
    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Poll::Ready(flushed) = Pin::new(&mut self.stream).poll_flush(cx) else {
            return self.poll_stall(cx);
        };
        (self.stall, self.progress) = (None, 0);
        Poll::Ready(flushed)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.withheld.is_some() {
            return Poll::Ready(Ok(()));
        }
        let closed = Pin::new(&mut self.stream).poll_shutdown(cx);
        if closed.is_ready() { closed } else { self.poll_stall(cx) }
    }
}
