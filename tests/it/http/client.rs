//! Requests through ureq, and what the tests ask of responses.

use std::io::{self, BufRead, BufReader, Read};
use std::time::Duration;

use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use ureq::http::{HeaderMap, Request, Response};
use ureq::{Agent, Body};

use super::*;

/// Turns a server that hangs into a failure.
pub const PATIENCE: Duration = Duration::from_secs(120);

pub type Headers<'a> = &'a [(&'a str, &'a str)];

pub fn escape(bytes: impl AsRef<[u8]>) -> String {
    percent_encode(bytes.as_ref(), NON_ALPHANUMERIC).to_string()
}

/// A target that does not start with a slash is below `/v1/topics/`.
pub struct Client {
    pub address: String,
    agent: Agent,
}

impl Client {
    pub fn new(address: String) -> Self {
        let config = Agent::config_builder().proxy(None).http_status_as_error(false);
        Self { address, agent: config.timeout_global(Some(PATIENCE)).build().into() }
    }

    /// One with connections of its own.
    pub fn another(&self) -> Self {
        Self::new(self.address.clone())
    }

    pub fn try_open(
        &self,
        method: &str,
        target: &str,
        headers: Headers<'_>,
        body: &[u8],
    ) -> Result<Response<Body>, ureq::Error> {
        let base = if target.starts_with('/') { "" } else { "/v1/topics/" };
        let url = format!("http://{}{base}{target}", self.address);
        let request = Request::builder().method(method).uri(url);
        let request =
            headers.iter().fold(request, |request, (name, it)| request.header(*name, *it));
        match method {
            "PUT" | "POST" | "PATCH" => self.agent.run(request.body(body)?),
            _ => self.agent.run(request.body(())?),
        }
    }

    pub fn send(
        &self,
        method: &str,
        target: &str,
        headers: Headers<'_>,
        body: impl AsRef<[u8]>,
    ) -> Reply {
        let (head, rest) =
            self.try_open(method, target, headers, body.as_ref()).unwrap().into_parts();
        let mut body = Vec::new();
        let is_whole = rest.into_reader().read_to_end(&mut body).is_ok();
        Reply { status: head.status.as_u16(), headers: head.headers, body, is_whole }
    }

    /// For a response that is read a line at a time.
    #[track_caller]
    pub fn stream(&self, method: &str, target: &str, headers: Headers<'_>, body: &str) -> Stream {
        let mut response = self.try_open(method, target, headers, body.as_bytes()).unwrap();
        assert_eq!(response.status(), 200, "{:?}", response.body_mut().read_to_string());
        response.into()
    }

    pub fn get(&self, target: &str) -> Reply {
        self.send("GET", target, &[], "")
    }

    pub fn put(&self, target: &str, body: impl AsRef<[u8]>) -> Reply {
        self.send("PUT", target, &[], body)
    }

    pub fn post(&self, target: &str, body: impl ToString) -> Reply {
        self.send("POST", target, &[], body.to_string())
    }

    pub fn patch(&self, target: &str, body: Value) -> Reply {
        self.send("PATCH", target, &[], body.to_string())
    }

    pub fn delete(&self, target: &str) -> Reply {
        self.send("DELETE", target, &[], "")
    }

    #[track_caller]
    pub fn create(&self, name: &str, topic: Value) {
        self.put(name, topic.to_string()).is(201);
    }

    /// Puts a key of `t`, and returns its ETag.
    #[track_caller]
    pub fn set(&self, key: &str, value: impl AsRef<[u8]>) -> String {
        self.put(&format!("t/keys/{key}"), value).ok().etag()
    }

    #[track_caller]
    pub fn value(&self, key: &str) -> Option<String> {
        let reply = self.get(&format!("t/keys/{key}"));
        if reply.status == 404 && reply.problem(404, "not_found", &[])["key_absent"] == true {
            return None;
        }
        Some(reply.ok().text())
    }

    #[track_caller]
    pub fn append(&self, messages: &[Value]) {
        assert_eq!(self.post("t/messages", lines(messages)).rows().len(), messages.len());
    }

    #[track_caller]
    pub fn table(&self) -> Table {
        replay(&self.get("t/keys").rows())
    }

    #[track_caller]
    pub fn compact(&self) -> Value {
        self.post("t/compact", "").rows().pop().unwrap()["result"].take()
    }
}

#[must_use]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Vec<u8>,
    /// Whether the body ended as HTTP says that it must.
    pub is_whole: bool,
}

impl Reply {
    #[track_caller]
    pub fn is(&self, status: u16) -> &Self {
        assert!(self.status == status && self.is_whole, "{}: {:.500}", self.status, self.text());
        self
    }

    #[track_caller]
    pub fn ok(&self) -> &Self {
        self.is(200)
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into()
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }

    #[track_caller]
    pub fn etag(&self) -> String {
        self.header("etag").unwrap().to_owned()
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        assert_eq!(self.ok().header("content-type"), Some("application/json"));
        serde_json::from_slice(&self.body).unwrap()
    }

    #[track_caller]
    pub fn rows(&self) -> Vec<Value> {
        assert_eq!(self.ok().header("content-type"), Some("application/jsonl"));
        self.printed()
    }

    /// The lines of the body, however it ended.
    #[track_caller]
    pub fn printed(&self) -> Vec<Value> {
        self.text().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    #[track_caller]
    pub fn problem(&self, status: u16, kind: &str, detail: &[&str]) -> Value {
        assert_eq!(self.is(status).header("content-type"), Some("application/problem+json"));
        let problem: Value = serde_json::from_slice(&self.body).unwrap();
        assert!(problem["status"] == status && problem["kind"] == kind, "{problem}");
        assert_has(problem["detail"].as_str().unwrap(), detail);
        problem
    }

    #[track_caller]
    pub fn invalid(&self, detail: &[&str]) -> Value {
        self.problem(400, "invalid_input", detail)
    }
}

pub struct Stream(Box<dyn BufRead + Send>);

impl From<Response<Body>> for Stream {
    fn from(response: Response<Body>) -> Self {
        Self(Box::new(BufReader::new(response.into_body().into_reader())))
    }
}

impl Stream {
    /// `None` at the proper end of the response, and an error where it was cut.
    pub fn line(&mut self) -> io::Result<Option<String>> {
        (&mut self.0).lines().next().transpose()
    }

    /// The next line that is no heartbeat.
    #[track_caller]
    pub fn row(&mut self) -> Value {
        loop {
            match self.line().unwrap().expect("the response has ended") {
                line if line.is_empty() => {}
                line => return serde_json::from_str(&line).unwrap(),
            }
        }
    }
}
