//! The command line's HTTP client, for a store's own socket and for `--server`. Its calls block.
//!
//! `response` reads an answer as it arrives, `endpoint` is where the server is, `tls` says whom to
//! trust, and `connection` knows how long one may be reused.

mod connection;
mod endpoint;
mod response;
mod tls;

use std::cell::RefCell;
use std::fmt::Display;

use bytes::Bytes;
use http_body_util::Full;
use hyper::{Method, Request, header};
use lastword::ErrorKind;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Serialize;
use tokio::runtime::{Builder, Runtime};

use crate::model::Problem;
use crate::output::json;
use crate::process::interrupt::{self, Interrupt};
use connection::Connection;
pub use endpoint::{Endpoint, ServerUrl};
pub use response::{Next, Response};

pub type Result<T = ()> = std::result::Result<T, Problem>;

const JSON: &str = "application/json";
pub const JSON_LINES: &str = "application/jsonl";
pub const TAR: &str = "application/x-tar";

pub struct Client {
    endpoint: Endpoint,
    /// A connection whose last response was read to its end.
    idle: RefCell<Option<Connection>>,
    /// Its thread notices when the server closes an idle connection.
    runtime: Runtime,
}

impl Client {
    pub fn connect(endpoint: Endpoint) -> Result<Self> {
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build();
        let runtime = runtime.map_err(|error| {
            Problem::new(ErrorKind::Io, format_args!("cannot start a thread: {error}"))
        })?;
        let idle = RefCell::new(Some(runtime.block_on(endpoint.connect())?));
        Ok(Self { endpoint, idle, runtime })
    }

    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    pub fn request(&self, method: Method, path: impl Into<String>) -> Call<'_> {
        Call {
            client: self,
            is_change: method != Method::GET,
            method,
            target: path.into(),
            body: None,
            interrupt: None,
        }
    }

    /// A read whose parameters go in the body, where a key of any length has room.
    pub fn query(&self, path: String, params: &impl Serialize) -> Call<'_> {
        let body = Some(("application/x-www-form-urlencoded", form(params).into_bytes()));
        Call { body, ..self.read_by_post(path) }
    }

    pub fn read_by_post(&self, path: impl Into<String>) -> Call<'_> {
        Call { is_change: false, ..self.request(Method::POST, path) }
    }

    /// A request that was not sent because the idle connection had closed goes on a new one.
    async fn exchange(
        &self,
        mut request: Request<Full<Bytes>>,
        is_change: bool,
    ) -> Result<Response<'_>> {
        let lost = |error| self.lost(&error, is_change);
        if let Some(mut connection) = self.idle.take()
            && connection.is_reusable().await
        {
            match connection.send(request).await {
                Ok(response) => return Ok(Response::new(self, connection, response, is_change)),
                Err(mut error) => {
                    request = error.take_message().ok_or_else(|| lost(error.into_error()))?
                }
            }
        }
        let mut connection = self.endpoint.connect().await?;
        let response = connection.send(request).await.map_err(|it| lost(it.into_error()))?;
        Ok(Response::new(self, connection, response, is_change))
    }

    fn lost(&self, error: &hyper::Error, is_change: bool) -> Problem {
        if error.is_parse() {
            return self.unexpected(format_args!("{error}{}", self.endpoint.hint()));
        }
        let doubt = if is_change { "; the change may or may not have been made" } else { "" };
        let cause = std::error::Error::source(error).map_or(error.to_string(), ToString::to_string);
        let text = format_args!("lost the connection to {}: {cause}{doubt}", self.endpoint);
        Problem { outcome_unknown: is_change, ..Problem::new(ErrorKind::Io, text) }
    }

    fn unexpected(&self, cause: impl Display) -> Problem {
        let text = format_args!("the answer of {} is not lastword's: {cause}", self.endpoint);
        Problem::new(ErrorKind::Io, text)
    }
}

/// A request that is being put together.
pub struct Call<'a> {
    client: &'a Client,
    method: Method,
    target: String,
    /// With its type.
    body: Option<(&'static str, Vec<u8>)>,
    is_change: bool,
    interrupt: Option<&'a Interrupt>,
}

impl<'a> Call<'a> {
    pub fn params(self, params: &impl Serialize) -> Self {
        Self { target: format!("{}?{}", self.target, form(params)), ..self }
    }

    pub fn json(self, body: &impl Serialize) -> Self {
        Self { body: Some((JSON, json::to_string(body).into_bytes())), ..self }
    }

    pub fn lines(self, lines: Vec<u8>) -> Self {
        Self { body: Some((JSON_LINES, lines)), ..self }
    }

    /// Gives up the wait for the response on a signal.
    pub fn until(self, interrupt: &'a Interrupt) -> Self {
        Self { interrupt: Some(interrupt), ..self }
    }

    /// Returns once the status is known, and fails unless it means success with this type of body.
    pub fn send(self, content_type: &str) -> Result<Response<'a>> {
        self.begin()?.expect_type(content_type)
    }

    fn begin(self) -> Result<Response<'a>> {
        let Self { client, method, target, body, is_change, interrupt } = self;
        let request = Request::builder()
            .method(method)
            .uri(target)
            .header(header::HOST, client.endpoint.host());
        let login = client.endpoint.authorization().into_iter();
        let request = login.fold(request, |it, value| it.header(header::AUTHORIZATION, value));
        let request = match body {
            Some((kind, body)) => request.header(header::CONTENT_TYPE, kind).body(body.into()),
            None => request.body(Full::default()),
        };
        let request = request.map_err(|error| {
            Problem::invalid(format_args!("cannot send that to a server: {error}"))
        })?;
        let interrupted = async {
            while !interrupt.is_some_and(Interrupt::requested) {
                tokio::time::sleep(interrupt::POLL).await;
            }
        };
        let response = client.runtime.block_on(async {
            tokio::select! {
                biased;
                () = interrupted => Err(response::interrupted()),
                response = client.exchange(request, is_change) => response,
            }
        });
        response?.check()
    }

    /// For a request that is answered with JSON.
    pub fn fetch<T: serde::de::DeserializeOwned>(self) -> Result<T> {
        self.send(JSON)?.json()
    }

    /// For one that is answered with a status alone.
    pub fn run(self) -> Result {
        self.begin()?.expect_no_body()
    }
}

fn form(params: &impl Serialize) -> String {
    let encoded = serde_qs::Config::new().use_form_encoding(true).serialize_string(params);
    // A parameter with no value is written as its bare name.
    let encoded = encoded.expect("parameters are flat structs");
    Vec::from_iter(encoded.split('&').filter(|pair| pair.contains('='))).join("&")
}

/// Makes a name one value of a query.
pub fn escape(name: &str) -> impl Display {
    const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');
    utf8_percent_encode(name, RESERVED)
}
