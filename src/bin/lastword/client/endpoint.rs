//! Where a server is, and connecting to it.

use std::fmt::{self, Display};
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use hyper::Uri;
use hyper::http::uri::Authority;
use lastword::ErrorKind;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::{Connection, Result};
use crate::model::Problem;
use crate::process::socket;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// A request may rightly take long, so only probes can tell that the server's machine is gone.
const KEEPALIVE: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct ServerUrl(Authority);

impl FromStr for ServerUrl {
    type Err = &'static str;

    fn from_str(text: &str) -> std::result::Result<Self, &'static str> {
        let expected = "expected the address of serve --http, such as http://127.0.0.1:8080";
        let url: Uri = text.parse().or(Err(expected))?;
        if url.scheme_str() == Some("https") {
            return Err("the server has no TLS, so its address starts with http://");
        }
        let is_bare = url.scheme_str().is_none_or(|it| it == "http")
            && url.path_and_query().is_none_or(|it| it == "/");
        // Without this, a port that is no number would be taken as none.
        let is_plain = |it: &&Authority| {
            *it.as_str() == *it.host() || (it.port().is_some() && !it.as_str().contains('@'))
        };
        url.authority().filter(|it| is_bare && is_plain(it)).cloned().map(Self).ok_or(expected)
    }
}

pub enum Endpoint {
    /// The socket in this store's directory.
    Store(PathBuf),
    Url(ServerUrl),
}

impl Endpoint {
    pub(super) fn host(&self) -> &str {
        match self {
            Self::Store(_) => "localhost",
            Self::Url(url) => url.0.as_str(),
        }
    }

    pub(super) async fn connect(&self) -> Result<Connection> {
        let connect = async {
            match self {
                Self::Store(dir) => {
                    let stream = socket::connect(dir)?;
                    stream.set_nonblocking(true)?;
                    Connection::open(socket::AsyncStream::from_std(stream)?).await
                }
                Self::Url(ServerUrl(url)) => {
                    let stream = TcpStream::connect((
                        url.host().trim_matches(['[', ']']),
                        url.port_u16().unwrap_or(80),
                    ))
                    .await?;
                    stream.set_nodelay(true)?;
                    let probes = TcpKeepalive::new().with_time(KEEPALIVE).with_interval(KEEPALIVE);
                    SockRef::from(&stream).set_tcp_keepalive(&probes)?;
                    Connection::open(stream).await
                }
            }
        };
        let connected = timeout(CONNECT_TIMEOUT, connect).await.unwrap_or_else(|it| Err(it.into()));
        connected.map_err(|error| {
            Problem::new(ErrorKind::Io, format_args!("cannot reach {self}: {error}"))
        })
    }
}

impl Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Store(dir) => write!(f, "the server of {}", dir.display()),
            Self::Url(url) => write!(f, "the server at http://{}", url.0),
        }
    }
}
