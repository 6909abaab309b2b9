//! A connection that sends exactly what it is told to, and reads only when it is told to.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;

use ureq::http::{HeaderMap, HeaderName};

use super::client::PATIENCE;
use super::*;

pub struct Socket(BufReader<TcpStream>);

impl Socket {
    pub fn connect(to: &Client) -> Self {
        let stream = TcpStream::connect(&to.address).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        Self(BufReader::new(stream))
    }

    /// Connects, and sends the head of a request such as `GET /healthz`.
    pub fn request(to: &Client, line: &str, headers: &[&str]) -> Self {
        let headers = String::from_iter(headers.iter().map(|header| format!("{header}\r\n")));
        let mut socket = Self::connect(to);
        socket.write(format!("{line} HTTP/1.1\r\nHost: localhost\r\n{headers}\r\n"));
        socket
    }

    pub fn write(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        self.0.get_mut().write_all(bytes.as_ref()).unwrap();
        self
    }

    pub fn write_chunk(&mut self, bytes: &[u8]) -> &mut Self {
        self.write([format!("{:x}\r\n", bytes.len()).as_bytes(), bytes, b"\r\n"].concat())
    }

    fn line(&mut self) -> Option<String> {
        (&mut self.0).lines().next()?.ok()
    }

    /// Reads a status and headers, and leaves the body.
    #[track_caller]
    pub fn head(&mut self) -> Reply {
        let status = self.line().expect("there is no response")[9..12].parse().unwrap();
        let mut headers = HeaderMap::new();
        while let Some((name, value)) = self.line().unwrap().split_once(": ") {
            headers.append(name.parse::<HeaderName>().unwrap(), value.parse().unwrap());
        }
        Reply { status, headers, body: Vec::new(), is_whole: true }
    }

    pub fn body(&mut self, head: Reply) -> Reply {
        let mut body = Vec::new();
        let is_whole = match (head.header("content-length"), head.header("transfer-encoding")) {
            (Some(length), _) => self.read(length.parse().unwrap(), &mut body).is_some(),
            (None, Some(_)) => self.read_chunks(&mut body).is_some(),
            (None, None) => self.0.read_to_end(&mut body).is_ok(),
        };
        Reply { body, is_whole, ..head }
    }

    #[track_caller]
    pub fn reply(&mut self) -> Reply {
        let head = self.head();
        self.body(head)
    }

    fn read(&mut self, length: usize, out: &mut Vec<u8>) -> Option<()> {
        ((&mut self.0).take(length as u64).read_to_end(out).ok()? == length).then_some(())
    }

    fn read_chunks(&mut self, out: &mut Vec<u8>) -> Option<()> {
        loop {
            let length = usize::from_str_radix(&self.line()?, 16).ok()?;
            self.read(length, out)?;
            self.line()?;
            if length == 0 {
                return Some(());
            }
        }
    }

    /// Waits until the server closes the connection, which must have nothing more to say.
    #[track_caller]
    pub fn expect_end(&mut self) {
        assert_eq!(self.0.fill_buf().unwrap(), b"");
    }
}
