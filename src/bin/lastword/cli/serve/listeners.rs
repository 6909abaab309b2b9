//! Where the server listens, and the rule that it faces a network only with TLS and a user.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpListener, ToSocketAddrs};

use crate::process::failure::{Failure, Result};
use crate::server::is_loopback;

/// An address that is resolved once, so that the one that is bound is the one that was checked.
pub struct ListenAddress {
    pub given: String,
    resolved: Vec<SocketAddr>,
}

impl ListenAddress {
    pub fn resolve(given: String) -> Result<Self> {
        let resolved = given.to_socket_addrs().map_err(|error| cannot_listen(&given, &error))?;
        Ok(Self { resolved: resolved.collect(), given })
    }

    /// Whether other machines may reach it.
    pub fn is_exposed(&self) -> bool {
        !self.resolved.iter().all(is_loopback)
    }

    pub fn bind(&self) -> Result<TcpListener> {
        TcpListener::bind(&*self.resolved).map_err(|error| cannot_listen(&self.given, &error))
    }
}

fn cannot_listen(address: &str, error: &io::Error) -> Failure {
    let text = format!("cannot listen on {address}: {error}");
    match error.kind() {
        ErrorKind::InvalidInput => Failure::usage(text + "; expected HOST:PORT"),
        _ => Failure::other(text),
    }
}

/// What a server that faces a network must have.
#[derive(Clone, Copy)]
pub struct Protection {
    pub has_tls: bool,
    pub has_user: bool,
}

impl Protection {
    /// What it lacks, with the way to get it.
    pub fn missing(self) -> Option<String> {
        let all = [
            (self.has_tls, "TLS (--tls-cert and --tls-key)"),
            (self.has_user, "a user (\"lastword user add NAME --admin\")"),
        ];
        let missing = Vec::from_iter(all.into_iter().filter(|it| !it.0).map(|it| it.1));
        (!missing.is_empty()).then(|| missing.join(" and "))
    }
}

#[cfg(test)]
mod tests {
    use super::ListenAddress;

    #[test]
    fn only_an_address_off_loopback_is_exposed() {
        let exposed = |address: &str| ListenAddress::resolve(address.into()).unwrap().is_exposed();
        assert!(["0.0.0.0:9092", "[::]:9092", "192.0.2.1:9092"].into_iter().all(exposed));
        assert!(!["127.0.0.1:1", "[::1]:1", "[::ffff:127.0.0.1]:1"].into_iter().any(exposed));
    }
}
