//! Mutual TLS between the nodes of a cluster.
//!
//! Both sides show a certificate of the peers' authority. The side that dials also checks that the
//! other's names the host that it has dialled.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::RwLock;
use rustls::pki_types::ServerName;
use rustls::server::WebPkiClientVerifier;
use rustls::version::TLS13;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream};

use super::tls::{provider, with_identity};
use crate::process::failure::{Failure, Result};
use crate::process::text_file;

pub struct PeerTlsFiles {
    pub authority: PathBuf,
    pub certificate: PathBuf,
    pub key: PathBuf,
}

pub struct PeerTls {
    files: PeerTlsFiles,
    sides: RwLock<(TlsAcceptor, TlsConnector)>,
}

impl PeerTls {
    pub fn load(files: PeerTlsFiles) -> Result<Self> {
        Ok(Self { sides: RwLock::new(sides(&files)?), files })
    }

    /// Reads the files again, for new connections. If they are no good, the old ones stay in use.
    pub fn reload(&self) {
        match sides(&self.files) {
            Ok(sides) => {
                *self.sides.write() = sides;
                tracing::info!("read the certificates for peers again");
            }
            Err(error) => tracing::error!("the old certificates for peers stay in use: {error}"),
        }
    }

    pub async fn accept(&self, stream: TcpStream) -> io::Result<TlsStream<TcpStream>> {
        let (from, handshake) = (stream.peer_addr()?.ip(), self.sides.read().0.accept(stream));
        handshake.await.map(Into::into).map_err(|error| explain(from, &error))
    }

    pub async fn connect(&self, host: &str, stream: TcpStream) -> io::Result<TlsStream<TcpStream>> {
        let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
        let handshake = self.sides.read().1.connect(name, stream);
        handshake.await.map(Into::into).map_err(|error| explain(host, &error))
    }
}

fn explain(peer: impl std::fmt::Display, error: &io::Error) -> io::Error {
    let text = format!(
        "the TLS handshake with {peer} has failed: {error}; each node needs a certificate that \
         --peer-ca has signed, and that names its host in --peers"
    );
    io::Error::new(error.kind(), text)
}

fn sides(files: &PeerTlsFiles) -> Result<(TlsAcceptor, TlsConnector)> {
    let unusable = |error: &dyn std::fmt::Display| {
        Failure::usage(format!("it is no authority's certificate: {error}"))
            .at(files.authority.display())
    };
    let mut roots = RootCertStore::empty();
    for certificate in text_file::certificates(&files.authority)? {
        roots.add(certificate).map_err(|error| unusable(&error))?;
    }
    let roots = Arc::new(roots);
    let verifier = WebPkiClientVerifier::builder_with_provider(Arc::clone(&roots), provider());
    let verifier = verifier.build().map_err(|error| unusable(&error))?;
    with_identity(&files.certificate, &files.key, |chain, secret| {
        let mut server = ServerConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&TLS13])?
            .with_client_cert_verifier(verifier)
            .with_single_cert(chain.clone(), secret.clone_key())?;
        // A session that is resumed shows no certificate, and so would outlast its own.
        server.send_tls13_tickets = 0;
        let client = ClientConfig::builder_with_provider(provider())
            .with_protocol_versions(&[&TLS13])?
            .with_root_certificates(roots)
            .with_client_auth_cert(chain, secret)?;
        Ok((Arc::new(server).into(), Arc::new(client).into()))
    })
}
