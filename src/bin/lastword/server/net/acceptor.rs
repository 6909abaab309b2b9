//! From an accepted socket to a stream that a protocol can use.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use tokio::net::TcpStream;
use tokio::sync::watch;

use super::{ConnectionLimit, Slot, Stream, Tls};
use crate::server::{log::warn, login::Authenticator, service::Guard};

/// What the Kafka and HTTP listeners share.
#[derive(Clone)]
pub struct Acceptor {
    pub limit: ConnectionLimit,
    pub tls: Option<Arc<Tls>>,
    pub authenticator: Arc<Authenticator>,
    pub stopping: watch::Receiver<bool>,
}

/// The client of a connection.
pub struct Peer {
    pub ip: IpAddr,
    /// The address that it has connected to.
    pub reached: SocketAddr,
    pub has_tls: bool,
    pub slot: Arc<Slot>,
    /// Its guard, if the server demanded no login when it connected.
    pub anonymous: Option<Guard>,
}

impl Acceptor {
    /// Gives a connection a slot, or else the reason why there is none.
    pub async fn admit(&self, stream: &TcpStream) -> Result<Peer, &str> {
        let (Ok(remote), Ok(reached)) = (stream.peer_addr(), stream.local_addr()) else {
            return Err("the client has left");
        };
        let (ip, has_tls) = (remote.ip().to_canonical(), self.tls.is_some());
        let slot = Arc::new(self.limit.admit(ip).await?);
        let anonymous = self.authenticator.logins.anonymous();
        if anonymous.is_some() && !has_tls {
            slot.logged_in();
        }
        Ok(Peer { ip, reached, has_tls, slot, anonymous })
    }

    /// Runs `protocol` on the connection, and cuts that short if the client does not log in in time.
    pub async fn serve<F: Future<Output = ()>>(
        mut self,
        stream: TcpStream,
        peer: Peer,
        protocol: impl FnOnce(Box<dyn Stream>, Peer) -> F,
    ) {
        let (ip, slot) = (peer.ip, Arc::clone(&peer.slot));
        let served = async {
            let stream = tokio::select! {
                secured = secure(self.tls.as_deref(), stream, ip) => secured?,
                _ = self.stopping.wait_for(|&stop| stop) => return None,
            };
            peer.anonymous.iter().for_each(|_| slot.logged_in());
            protocol(stream, peer).await;
            Some(())
        };
        tokio::select! {
            _ = served => {}
            cause = slot.expired() => {
                self.authenticator.expired.inc();
                warn(format_args!("closed the connection from {ip}: {cause}"));
            }
        }
    }
}

/// Makes the handshake if there is TLS, and logs why that has failed.
pub async fn secure(tls: Option<&Tls>, stream: TcpStream, ip: IpAddr) -> Option<Box<dyn Stream>> {
    let Some(tls) = tls else { return Some(Box::new(stream)) };
    let report = |error: &io::Error| {
        if error.kind() == io::ErrorKind::InvalidData {
            warn(format_args!(
                "the TLS handshake with {ip} has failed: {error}; a client must use TLS here, and \
                 trust the server's certificate"
            ));
        }
    };
    tls.accept(stream).await.inspect_err(report).ok()
}
