//! The server's side of TLS.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::RwLock;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use rustls::{InconsistentKeys, ServerConfig};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;

use super::Stream;
use crate::process::failure::{Failure, Result};
use crate::process::text_file;

/// The most that a client may send in a handshake. An ordinary one takes a fifth of it.
const MAX_HANDSHAKE_BYTES: u64 = 16 << 10;
/// What a connection holds of its encrypted output, outside the memory budget.
const WRITE_BUFFER_BYTES: usize = 32 << 10;

pub struct Tls {
    certificate: PathBuf,
    key: PathBuf,
    acceptor: RwLock<TlsAcceptor>,
}

impl Tls {
    pub fn load(certificate: PathBuf, key: PathBuf) -> Result<Self> {
        Ok(Self { acceptor: RwLock::new(acceptor(&certificate, &key)?), certificate, key })
    }

    /// Reads the files again, for new connections. If they are no good, the old ones stay in use.
    pub fn reload(&self) {
        match acceptor(&self.certificate, &self.key) {
            Ok(acceptor) => {
                *self.acceptor.write() = acceptor;
                tracing::info!(certificate = ?self.certificate, "read the certificate again");
            }
            Err(error) => tracing::error!("the old certificate stays in use: {error}"),
        }
    }

    pub async fn accept(&self, stream: TcpStream) -> io::Result<Box<dyn Stream>> {
        let (input, output) = stream.into_split();
        let limited = tokio::io::join(input.take(MAX_HANDSHAKE_BYTES), output);
        let handshake = self.acceptor.read().accept(limited);
        let mut stream = handshake.await?;
        let (limited, session) = stream.get_mut();
        limited.reader_mut().set_limit(u64::MAX);
        session.set_buffer_limit(Some(WRITE_BUFFER_BYTES));
        Ok(Box::new(stream))
    }
}

fn acceptor(certificate: &Path, key: &Path) -> Result<TlsAcceptor> {
    let config = with_identity(certificate, key, |chain, secret| {
        let builder = ServerConfig::builder_with_provider(provider());
        builder
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, secret)
    });
    config.map(|it| Arc::new(it).into())
}

pub(super) fn provider() -> Arc<CryptoProvider> {
    rustls::crypto::aws_lc_rs::default_provider().into()
}

/// Reads a certificate's chain and its key, and has `configure` use them.
pub(super) fn with_identity<T>(
    certificate: &Path,
    key: &Path,
    configure: impl FnOnce(
        Vec<CertificateDer<'static>>,
        PrivateKeyDer<'static>,
    ) -> Result<T, rustls::Error>,
) -> Result<T> {
    let chain = text_file::certificates(certificate)?;
    // The parser's errors quote the file, which is a secret.
    let secret = PrivateKeyDer::from_pem_slice(text_file::read(key)?.as_bytes()).map_err(|_| {
        Failure::usage("it has no private key in PEM form, or one with a passphrase")
            .at(key.display())
    })?;
    let (certificate, key) = (certificate.display(), key.display());
    configure(chain, secret).map_err(|error| match error {
        rustls::Error::InconsistentKeys(InconsistentKeys::KeyMismatch) => Failure::usage(format!(
            "{key} is not the key of the first certificate in {certificate}"
        )),
        _ => Failure::usage(format!("cannot use {certificate} with {key}: {error}")),
    })
}
