//! A listening socket that logs a failed `accept`, and tries again.

use std::time::Duration;

use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Runtime;

use super::log::warn;

pub struct Listener(TcpListener);

impl Listener {
    pub fn new(socket: std::net::TcpListener, runtime: &Runtime) -> std::io::Result<Self> {
        let _context = runtime.enter();
        socket.set_nonblocking(true)?;
        TcpListener::from_std(socket).map(Self)
    }

    pub async fn accept(&self) -> TcpStream {
        loop {
            match self.0.accept().await {
                Ok((stream, _)) => return stream,
                // The usual cause is a lack of descriptors, which ends when connections close.
                Err(error) => warn(format_args!("cannot accept a connection: {error}")),
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }
}
