//! Reads an answer as it arrives. Dropping it before its end closes its connection.

use std::io::{self, Read};
use std::ops::ControlFlow;
use std::str::FromStr;

use bytes::{Buf, Bytes, BytesMut};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::{StatusCode, header};
use lastword::ErrorKind;
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use super::{Client, Connection, Result};
use crate::model::{ErrorLine, JobLine, OnProgress, Problem, Progress};
use crate::process::interrupt::POLL;

/// How a wait for more of a response has ended.
pub enum Next<T> {
    Arrived(T),
    /// Nothing has come for a moment, so the caller can look for a signal.
    Silence,
    End,
}

pub struct Response<'a> {
    client: &'a Client,
    is_change: bool,
    /// `None` once the response has ended, or if the connection is not to be used again.
    connection: Option<Connection>,
    inner: hyper::Response<Incoming>,
    buffer: BytesMut,
    /// How much of the buffer is known to have no line end.
    searched: usize,
}

pub(super) fn interrupted() -> Problem {
    Problem::new(ErrorKind::Interrupted, "interrupted")
}

impl<'a> Response<'a> {
    pub(super) fn new(
        client: &'a Client,
        connection: Connection,
        inner: hyper::Response<Incoming>,
        is_change: bool,
    ) -> Self {
        Self {
            client,
            is_change,
            connection: Some(connection),
            inner,
            buffer: BytesMut::new(),
            searched: 0,
        }
    }

    pub(super) fn check(mut self) -> Result<Self> {
        let (status, client) = (self.inner.status(), self.client);
        if status.is_success() {
            return Ok(self);
        }
        // A server that has not read all of the request is about to close the connection.
        self.connection = None;
        let other = |_| client.unexpected(format_args!("its status is {status}"));
        let problem = serde_json::from_slice(&self.rest()?).unwrap_or_else(other);
        if status == StatusCode::UNAUTHORIZED && client.endpoint.authorization().is_none() {
            let text = format_args!("{} needs a user; name one with --user", client.endpoint);
            return Err(Problem::new(problem.kind, text));
        }
        Err(problem)
    }

    /// Another program's empty answer must not pass for an empty table.
    pub(super) fn expect_type(self, expected: &str) -> Result<Self> {
        let found = self.header::<String>(header::CONTENT_TYPE.as_str()).unwrap_or_default();
        match found.split(';').next() == Some(expected) {
            true => Ok(self),
            false => Err(self.client.unexpected(format_args!("its type is {found:?}"))),
        }
    }

    pub(super) fn expect_no_body(self) -> Result {
        match self.inner.status() {
            StatusCode::CREATED | StatusCode::ACCEPTED | StatusCode::NO_CONTENT => {
                self.rest().map(drop)
            }
            status => Err(self.client.unexpected(format_args!("its status is {status}"))),
        }
    }

    pub fn header<T: FromStr>(&self, name: &str) -> Option<T> {
        self.inner.headers().get(name)?.to_str().ok()?.parse().ok()
    }

    fn fill(&mut self) -> Result<Next<()>> {
        let frame = self.client.runtime.block_on(async { timeout(POLL, self.inner.frame()).await });
        match frame {
            Err(_) => Ok(Next::Silence),
            Ok(Some(frame)) => {
                let frame = frame.map_err(|error| self.client.lost(&error, self.is_change))?;
                self.buffer.extend_from_slice(frame.data_ref().map_or(&[], |data| data));
                Ok(Next::Arrived(()))
            }
            Ok(None) => {
                if let Some(connection) = self.connection.take() {
                    self.client.idle.replace(Some(connection));
                }
                Ok(Next::End)
            }
        }
    }

    fn rest(mut self) -> Result<Bytes> {
        while !matches!(self.fill()?, Next::End) {}
        Ok(self.buffer.freeze())
    }

    pub fn json<T: DeserializeOwned>(self) -> Result<T> {
        let client = self.client;
        serde_json::from_slice(&self.rest()?).map_err(|error| client.unexpected(error))
    }

    pub fn parse<T: DeserializeOwned>(&self, line: &[u8]) -> Result<T> {
        serde_json::from_slice(line).map_err(|error| self.client.unexpected(error))
    }

    /// Whether [`Self::line`] may have to wait.
    pub fn is_drained(&self) -> bool {
        memchr::memchr(b'\n', &self.buffer[self.searched..]).is_none()
    }

    /// The next line that is not blank. One that reports an error is that error.
    pub fn line(&mut self) -> Result<Next<BytesMut>> {
        loop {
            if let Some(at) = memchr::memchr(b'\n', &self.buffer[self.searched..]) {
                let line = self.buffer.split_to(std::mem::take(&mut self.searched) + at + 1);
                match &line[..] {
                    b"\n" => continue,
                    _ if line.starts_with(b"{\"error\":") => {
                        return Err(self.parse::<ErrorLine>(&line)?.error);
                    }
                    _ => return Ok(Next::Arrived(line)),
                }
            }
            self.searched = self.buffer.len();
            match self.fill()? {
                Next::Arrived(()) => {}
                Next::Silence => return Ok(Next::Silence),
                Next::End if self.buffer.is_empty() => return Ok(Next::End),
                Next::End => return Err(self.client.unexpected("it ends inside a line")),
            }
        }
    }

    /// Each line as a `T`.
    pub fn values<T: DeserializeOwned>(mut self) -> impl Iterator<Item = Result<T>> + use<'a, T> {
        std::iter::from_fn(move || {
            loop {
                match self.line() {
                    Ok(Next::Arrived(line)) => return Some(self.parse(&line)),
                    Ok(Next::Silence) => {}
                    Ok(Next::End) => return None,
                    Err(problem) => return Some(Err(problem)),
                }
            }
        })
    }

    /// All of its lines, which must be `count`.
    pub fn exactly<T: DeserializeOwned>(self, count: usize) -> Result<Vec<T>> {
        let (client, all) = (self.client, self.values().collect::<Result<Vec<T>>>()?);
        match all.len() {
            found if found == count => Ok(all),
            found => Err(client.unexpected(format_args!("it has {found} lines for {count}"))),
        }
    }

    /// Follows long work to its result. If `progress` breaks, the server stops the work.
    pub fn job<T: DeserializeOwned>(mut self, progress: OnProgress<'_>) -> Result<T> {
        let mut reached = Progress::default();
        loop {
            match self.line()? {
                Next::Arrived(line) => match self.parse(&line)? {
                    JobLine::Progress(now) => reached = now,
                    JobLine::Result(result) => return Ok(result),
                },
                Next::Silence => {}
                Next::End => return Err(self.client.unexpected("it has no result")),
            }
            if progress(reached).is_break() {
                return Err(interrupted());
            }
        }
    }

    /// The body as a stream. `progress` is told the bytes so far, also while none come.
    pub fn reader(self, progress: impl FnMut(u64) -> ControlFlow<()>) -> impl Read {
        BodyReader { response: self, progress, done: 0 }
    }
}

struct BodyReader<'a, P> {
    response: Response<'a>,
    progress: P,
    done: u64,
}

impl<P: FnMut(u64) -> ControlFlow<()>> Read for BodyReader<'_, P> {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let failed = |problem: Problem| io::Error::other(problem.detail.into_string());
        while self.response.buffer.is_empty()
            && !matches!(self.response.fill().map_err(failed)?, Next::End)
        {
            if (self.progress)(self.done).is_break() {
                return Err(failed(interrupted()));
            }
        }
        let count = (&mut self.response.buffer).reader().read(out)?;
        self.done += count as u64;
        Ok(count)
    }
}
