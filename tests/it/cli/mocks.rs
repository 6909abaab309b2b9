//! What `--server` may meet in place of a sound server. Each listens on loopback.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::thread;

/// Returns its URL. Its threads last as long as the process.
fn listen(serve: impl Fn(TcpStream) -> io::Result<()> + Clone + Send + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let serve = serve.clone();
            thread::spawn(move || serve(client));
        }
    });
    url
}

/// Answers every request with these bytes.
pub fn answering(answer: String) -> String {
    listen(move |mut client| {
        client.read_exact(&mut [0])?;
        client.write_all(answer.as_bytes())?;
        client.shutdown(Shutdown::Write)?;
        io::copy(&mut client, &mut io::sink()).map(drop)
    })
}

/// Stands before the server at `address` like a slow network: a client learns that the server has
/// closed a connection only after it has sent more on it.
pub fn delaying_closes(address: String) -> String {
    listen(move |mut client| {
        let mut server = TcpStream::connect(&address)?;
        let (mut responses, mut to_client) = (server.try_clone()?, client.try_clone()?);
        let responder = thread::spawn(move || io::copy(&mut responses, &mut to_client));
        let mut chunk = [0; 4096];
        loop {
            let count = client.read(&mut chunk)?;
            if count == 0 || responder.is_finished() {
                return server.shutdown(Shutdown::Both);
            }
            server.write_all(&chunk[..count])?;
        }
    })
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    /// The connection is closed.
    Cut,
    /// The connection stays open, and brings nothing more.
    Stall,
}

/// Stands before the server at `address`, and fails where a response has `marker`.
pub fn relay(address: String, marker: &'static str, fault: Fault) -> String {
    listen(move |mut client| {
        let mut server = TcpStream::connect(&address)?;
        let (mut requests, mut to_server) = (client.try_clone()?, server.try_clone()?);
        thread::spawn(move || {
            _ = io::copy(&mut requests, &mut to_server);
            to_server.shutdown(Shutdown::Both)
        });
        let (mut seen, mut chunk) = (Vec::new(), [0; 4096]);
        loop {
            let (start, count) = (seen.len(), server.read(&mut chunk)?);
            seen.extend(&chunk[..count]);
            let from = start.saturating_sub(marker.len());
            let found = seen[from..].windows(marker.len()).position(|it| it == marker.as_bytes());
            client.write_all(&seen[start..found.map_or(seen.len(), |at| start.max(from + at))])?;
            match found {
                Some(_) if fault == Fault::Stall => return Ok(()),
                None if count > 0 => {}
                _ => return client.shutdown(Shutdown::Both),
            }
        }
    })
}
