//! Where a server is, and connecting to it.

use std::fmt::{self, Display};
use std::io;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::Uri;
use hyper::http::uri::Authority;
use lastword::ErrorKind;
use rustls::CertificateError::UnknownIssuer;
use rustls::pki_types::ServerName;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use super::{Connection, Result, tls};
use crate::model::{Password, Problem};
use crate::process::{failure, socket};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// A request may rightly take long, so only probes can tell that the server's machine is gone.
const KEEPALIVE: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct ServerUrl {
    authority: Authority,
    has_tls: bool,
}

impl FromStr for ServerUrl {
    type Err = &'static str;

    fn from_str(text: &str) -> std::result::Result<Self, &'static str> {
        if text.contains('@') {
            return Err("name the user with --user, and give its password in LASTWORD_PASSWORD");
        }
        let expected = "expected the address of serve --http, such as http://127.0.0.1:8080";
        let url: Uri = text.parse().or(Err(expected))?;
        let is_bare = url.scheme_str().is_none_or(|it| ["http", "https"].contains(&it))
            && url.path_and_query().is_none_or(|it| it == "/");
        // Without this, a port that is no number would be taken as none.
        let is_plain = |it: &&Authority| *it.as_str() == *it.host() || it.port().is_some();
        let authority = url.authority().filter(|it| is_bare && is_plain(it)).ok_or(expected)?;
        Ok(Self { authority: authority.clone(), has_tls: url.scheme_str() == Some("https") })
    }
}

impl ServerUrl {
    fn host(&self) -> &str {
        self.authority.host().trim_matches(['[', ']'])
    }

    /// Whether nobody on a network can read what is sent to it.
    pub fn is_private(&self) -> bool {
        let is_loopback = |address: IpAddr| address.to_canonical().is_loopback();
        self.has_tls || self.host() == "localhost" || self.host().parse().is_ok_and(is_loopback)
    }
}

#[derive(Clone)]
pub enum Endpoint {
    /// The socket in this store's directory.
    Store(PathBuf),
    Network(Box<NetworkServer>),
}

#[derive(Clone)]
pub struct NetworkServer {
    url: ServerUrl,
    tls: Option<TlsConnector>,
    authorization: Option<String>,
}

impl Endpoint {
    /// `trusted` is a file of certificates, in place of the system's.
    pub fn network(
        url: ServerUrl,
        trusted: Option<&Path>,
        login: Option<(&str, Password)>,
    ) -> failure::Result<Self> {
        let tls = url.has_tls.then(|| tls::connector(trusted)).transpose()?;
        let basic = |(user, Password(password))| {
            format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}")))
        };
        Ok(Self::Network(Box::new(NetworkServer { url, tls, authorization: login.map(basic) })))
    }

    pub(super) fn host(&self) -> &str {
        match self {
            Self::Store(_) => "localhost",
            Self::Network(server) => server.url.authority.as_str(),
        }
    }

    pub(super) fn authorization(&self) -> Option<&str> {
        match self {
            Self::Store(_) => None,
            Self::Network(server) => server.authorization.as_deref(),
        }
    }

    /// What to try after an answer that is not HTTP.
    pub(super) fn hint(&self) -> &'static str {
        match self {
            Self::Network(server) if server.tls.is_none() => "; if it has TLS, use https://",
            _ => "",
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
                Self::Network(server) => server.connect().await,
            }
        };
        let connected = timeout(CONNECT_TIMEOUT, connect).await.unwrap_or_else(|it| Err(it.into()));
        connected.map_err(|error| {
            let hint = match error.get_ref().and_then(|it| it.downcast_ref()) {
                Some(rustls::Error::InvalidCertificate(UnknownIssuer)) => {
                    "; name its certificate, or its authority's, with --tls-ca"
                }
                Some(rustls::Error::InvalidMessage(_)) => "; if it has no TLS, use http://",
                _ => "",
            };
            Problem::new(ErrorKind::Io, format_args!("cannot reach {self}: {error}{hint}"))
        })
    }
}

impl NetworkServer {
    async fn connect(&self) -> io::Result<Connection> {
        let ServerUrl { authority, has_tls } = &self.url;
        let port = authority.port_u16().unwrap_or(if *has_tls { 443 } else { 80 });
        let stream = TcpStream::connect((self.url.host(), port)).await?;
        stream.set_nodelay(true)?;
        let probes = TcpKeepalive::new().with_time(KEEPALIVE).with_interval(KEEPALIVE);
        SockRef::from(&stream).set_tcp_keepalive(&probes)?;
        let Some(tls) = &self.tls else { return Connection::open(stream).await };
        let name = ServerName::try_from(self.url.host().to_owned()).map_err(io::Error::other)?;
        Connection::open(tls.connect(name, stream).await?).await
    }
}

impl Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Store(dir) => write!(f, "the server of {}", dir.display()),
            Self::Network(server) => {
                let scheme = if server.url.has_tls { "https" } else { "http" };
                write!(f, "the server at {scheme}://{}", server.url.authority)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::ServerUrl;

    #[test]
    fn only_tls_and_loopback_are_private() {
        let is_private = |url: &str| url.parse::<ServerUrl>().unwrap().is_private();
        assert!(
            ["https://db.example", "localhost:1", "http://127.0.0.9", "http://[::1]:1"]
                .into_iter()
                .all(is_private)
        );
        assert!(
            !["http://db.example", "192.0.2.1:1", "http://localhost.example"]
                .into_iter()
                .any(is_private)
        );
    }
}
