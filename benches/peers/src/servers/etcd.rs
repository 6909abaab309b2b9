//! etcd, through its own gRPC interface. The messages have only the fields that are used here.

use std::net::SocketAddr;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use bytes::{BufMut, Bytes};
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http2;
use hyper::{Request, header};
use hyper_util::rt::TokioExecutor;
use prost::Message;

use super::{Connection, Consistency, Server};
use crate::workload::Row;

/// A flag for compression, and a length.
const FRAME_HEADER_BYTES: usize = 5;

pub fn is_installed() -> bool {
    Command::new("etcd").arg("--version").stdout(Stdio::null()).status().is_ok()
}

pub fn start(dir: &Path, nodes: usize) -> Result<Vec<Server>> {
    let addresses = super::free_addresses(nodes)?;
    let members = addresses.iter().enumerate().map(|(name, it)| format!("{name}=http://{}", it[1]));
    let members = Vec::from_iter(members).join(",");
    Server::start_all(addresses.into_iter().enumerate().map(|(name, [clients, peers, _])| {
        let mut command = Command::new("etcd");
        command.arg("--data-dir").arg(dir.join(format!("etcd-{name}")));
        command.args([format!("--name={name}"), format!("--initial-cluster={members}")]);
        command.args(
            ["listen-client-urls", "advertise-client-urls"]
                .map(|it| format!("--{it}=http://{clients}")),
        );
        command.args(
            ["listen-peer-urls", "initial-advertise-peer-urls"]
                .map(|it| format!("--{it}=http://{peers}")),
        );
        (command, clients)
    }))
}

#[derive(Message)]
struct StatusResponse {
    #[prost(message, required, tag = 1)]
    header: ResponseHeader,
    #[prost(uint64, tag = 4)]
    leader: u64,
}

#[derive(Message)]
struct ResponseHeader {
    #[prost(uint64, tag = 2)]
    member_id: u64,
}

#[derive(Message)]
struct RangeRequest {
    #[prost(bytes, tag = 1)]
    key: Vec<u8>,
    #[prost(bool, tag = 7)]
    serializable: bool,
}

#[derive(Message)]
struct RangeResponse {
    #[prost(message, repeated, tag = 2)]
    kvs: Vec<KeyValue>,
}

#[derive(Message)]
struct KeyValue {
    #[prost(bytes = "bytes", tag = 5)]
    value: Bytes,
}

#[derive(Message)]
struct PutRequest {
    #[prost(bytes, tag = 1)]
    key: Vec<u8>,
    #[prost(bytes = "bytes", tag = 2)]
    value: Bytes,
}

impl From<Row> for PutRequest {
    fn from(row: Row) -> Self {
        Self { key: row.key.to_vec(), value: row.value.into() }
    }
}

#[derive(Message)]
struct TxnRequest {
    #[prost(message, repeated, tag = 2)]
    success: Vec<RequestOp>,
}

#[derive(Message)]
struct RequestOp {
    #[prost(message, tag = 2)]
    request_put: Option<PutRequest>,
}

pub struct Grpc(http2::SendRequest<Full<Bytes>>);

impl Grpc {
    async fn call(&mut self, uri: &'static str, message: impl Message) -> Result<Bytes> {
        let mut frame = Vec::with_capacity(FRAME_HEADER_BYTES + message.encoded_len());
        frame.put_u8(0);
        frame.put_u32(message.encoded_len() as u32);
        message.encode(&mut frame)?;
        let request = Request::post(hyper::Uri::from_static(uri))
            .header(header::CONTENT_TYPE, "application/grpc")
            .header(header::TE, "trailers");
        self.0.ready().await?;
        let (head, body) = self.0.send_request(request.body(frame.into())?).await?.into_parts();
        let body = body.collect().await?;
        let trailers = body.trailers().unwrap_or(&head.headers);
        ensure!(
            trailers.get("grpc-status").is_some_and(|it| it == "0"),
            "etcd has answered {trailers:?}"
        );
        Ok(body.to_bytes().split_off(FRAME_HEADER_BYTES))
    }
}

impl Connection for Grpc {
    async fn open(address: SocketAddr) -> Result<Self> {
        let (sender, connection) =
            http2::handshake(TokioExecutor::new(), super::connect(address).await?).await?;
        tokio::spawn(connection);
        Ok(Self(sender))
    }

    async fn get(&mut self, key: &[u8], consistency: Consistency) -> Result<Bytes> {
        let request = RangeRequest {
            key: key.into(),
            serializable: consistency == Consistency::Serializable,
        };
        let mut response = RangeResponse::decode(
            self.call("http://127.0.0.1/etcdserverpb.KV/Range", request).await?,
        )?;
        Ok(response.kvs.pop().context("etcd has lost a key")?.value)
    }

    async fn put(&mut self, row: Row) -> Result<()> {
        self.call("http://127.0.0.1/etcdserverpb.KV/Put", PutRequest::from(row)).await.map(drop)
    }

    async fn is_raft_leader(&mut self) -> Result<bool> {
        let status = self.call("http://127.0.0.1/etcdserverpb.Maintenance/Status", ()).await?;
        let StatusResponse { header, leader } = StatusResponse::decode(status)?;
        ensure!(leader != 0, "etcd has no leader");
        Ok(leader == header.member_id)
    }

    async fn put_batch(&mut self, rows: &[Row]) -> Result<()> {
        let success =
            rows.iter().map(|row| RequestOp { request_put: Some((*row).into()) }).collect();
        self.call("http://127.0.0.1/etcdserverpb.KV/Txn", TxnRequest { success }).await.map(drop)
    }
}
