//! `lastword serve --http`.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http1;
use hyper::{Method, Request, header};
use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
use serde_json::{Value, json};

use super::{Connection, Consistency, Server};
use crate::workload::Row;

/// Builds this checkout's binary for release, and returns its path.
pub fn build() -> Result<PathBuf> {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args([
        "build",
        "--release",
        "--bin",
        "lastword",
        "--message-format=json-render-diagnostics",
    ]);
    let built = cargo
        .current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../.."))
        .stderr(Stdio::inherit())
        .output()?;
    let messages =
        serde_json::Deserializer::from_slice(&built.stdout).into_iter::<Value>().flatten();
    messages
        .filter_map(|it| it["executable"].as_str().map(PathBuf::from))
        .last()
        .context("the build has failed")
}

/// Serves a new topic from one store, or from a cluster of several.
pub async fn start(binary: &Path, dir: &Path, nodes: usize, queues: u32) -> Result<Vec<Server>> {
    let addresses = super::free_addresses(nodes)?;
    let peers = (1..).zip(&addresses).map(|(id, it)| format!("{id}={}", it[2]));
    let peers = Vec::from_iter(peers).join(",");
    let servers = Server::start_all((1..).zip(addresses).map(|(id, [kafka, http, _])| {
        let mut command = Command::new(binary);
        command.arg("--dir").arg(dir.join(format!("node-{id}")));
        command.args(["serve".into(), format!("--listen={kafka}"), format!("--http={http}")]);
        if nodes > 1 {
            command.args([format!("--node-id={id}"), format!("--peers={peers}")]);
        }
        (command, http)
    }))?;
    if nodes > 1 {
        super::raft_leader::<Http>(&servers).await?;
    }
    let topic = json!({"queues": queues}).to_string();
    Http::open(servers[0].address)
        .await?
        .call(Method::PUT, "/v1/topics/t".into(), topic.into())
        .await?;
    Ok(servers)
}

pub struct Http(http1::SendRequest<Full<Bytes>>);

impl Http {
    async fn call(&mut self, method: Method, path: String, body: Bytes) -> Result<Bytes> {
        let request = Request::builder().method(method).uri(path).header(header::HOST, "127.0.0.1");
        self.0.ready().await?;
        let response = self.0.send_request(request.body(Full::new(body))?).await?;
        let (status, body) = (response.status(), response.collect().await?.to_bytes());
        ensure!(status.is_success(), "lastword has answered {status}: {body:?}");
        Ok(body)
    }

    /// The cluster's status, once all nodes are up and nothing is moving.
    pub async fn cluster(&mut self) -> Result<Value> {
        let status = self.call(Method::GET, "/v1/cluster".into(), Bytes::new()).await?;
        let status: Value = serde_json::from_slice(&status)?;
        let nodes = status["nodes"].as_array().context("the status has no nodes")?;
        let is_settled = status["settled"] == true && nodes.iter().all(|it| it["up"] == true);
        ensure!(is_settled, "the cluster has not settled");
        Ok(status)
    }
}

fn path(key: &[u8]) -> String {
    format!("/v1/topics/t/keys/{}", percent_encode(key, NON_ALPHANUMERIC))
}

impl Connection for Http {
    async fn open(address: SocketAddr) -> Result<Self> {
        let (sender, connection) = http1::handshake(super::connect(address).await?).await?;
        tokio::spawn(connection);
        Ok(Self(sender))
    }

    async fn get(&mut self, key: &[u8], _: Consistency) -> Result<Bytes> {
        self.call(Method::GET, path(key), Bytes::new()).await
    }

    async fn put(&mut self, row: Row) -> Result<()> {
        self.call(Method::PUT, path(&row.key), row.value.into()).await.map(drop)
    }

    async fn is_raft_leader(&mut self) -> Result<bool> {
        self.cluster().await.map(|status| status["controller"] == status["node"])
    }

    async fn put_batch(&mut self, rows: &[Row]) -> Result<()> {
        let message = |row: &Row| {
            Ok(json!({"key": str::from_utf8(&row.key)?, "value": str::from_utf8(row.value)?}))
        };
        let body = rows.iter().map(message).collect::<Result<Value>>()?.to_string();
        self.call(Method::POST, "/v1/topics/t/messages".into(), body.into()).await.map(drop)
    }
}
