//! A connection until its client has logged in. It takes a few small requests, one at a time, and
//! none of the memory budget.

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};

use super::errors::Disconnect;
use super::frames::FrameReader;
use super::handlers::api_versions;
use super::protocol::*;
use super::sasl::{Exchange, Progress, Refusal};
use crate::server::login::{Authenticator, LoginError};
use crate::server::{net::Peer, service::Guard};

type Result<T = ()> = std::result::Result<T, Disconnect>;

/// It has room for the longest name and password.
const MAX_REQUEST_BYTES: usize = 4 << 10;
/// A client asks for the versions again if its first request was too new.
const MAX_FIRST_REQUESTS: usize = 5;

/// How the messages of SASL travel.
#[derive(Clone, Copy)]
enum Framing {
    /// After version 0 of SaslHandshake, each is a frame.
    Bare,
    InRequests,
}

pub struct Login<'a, R, W> {
    pub authenticator: &'a Authenticator,
    pub peer: &'a Peer,
    pub input: &'a mut FrameReader<R>,
    pub output: &'a mut W,
}

impl<R: AsyncRead + Unpin, W: AsyncWrite + Unpin> Login<'_, R, W> {
    pub async fn run(mut self) -> Result<Guard> {
        let (mut exchange, framing) = self.choose_mechanism().await?;
        loop {
            let (header, message) = self.receive_message(framing).await?;
            let step = exchange.step(self.authenticator, self.peer.ip, &message).await;
            let (answer, progress) = match step {
                Ok(step) => step,
                Err(refusal) => return self.refuse(header, refusal).await,
            };
            if let Progress::Done(_) = progress {
                self.peer.slot.logged_in();
            }
            self.send_message(header, answer).await?;
            match progress {
                Progress::Continue(next) => exchange = next,
                Progress::Done(guard) => return Ok(guard),
            }
        }
    }

    async fn choose_mechanism(&mut self) -> Result<(Exchange, Framing)> {
        for _ in 0..MAX_FIRST_REQUESTS {
            match self.receive(&[Api::ApiVersions, Api::SaslHandshake]).await? {
                (header, Request::ApiVersions(request)) => {
                    self.send(header.encode_response(&api_versions(&header, request))).await?;
                }
                (header, Request::SaslHandshake(request)) => {
                    let framing =
                        if header.version == 0 { Framing::Bare } else { Framing::InRequests };
                    return Ok((self.handshake(&header, &request.mechanism).await?, framing));
                }
                _ => break,
            }
        }
        Err(Disconnect::NoLogin)
    }

    async fn handshake(&mut self, header: &RequestHeader, wanted: &str) -> Result<Exchange> {
        let offers = Exchange::offers(self.peer.has_tls || self.peer.ip.is_loopback());
        let mechanisms = offers.iter().map(|(name, _)| name.clone()).collect();
        let chosen = offers.into_iter().find(|(name, _)| name == wanted);
        let error_code = Code::of(chosen.as_ref().ok_or(Code::UNSUPPORTED_SASL_MECHANISM));
        self.send(header.encode_response(&SaslHandshakeResponse { error_code, mechanisms }))
            .await?;
        chosen.map(|(_, exchange)| exchange).ok_or(Disconnect::UnknownMechanism)
    }

    /// Clients give up after an error in a response, but try again after a closed connection.
    async fn refuse(mut self, header: Option<RequestHeader>, refusal: Refusal) -> Result<Guard> {
        if let Some(header) = header
            && !matches!(refusal, Refusal::Login(LoginError::Throttled))
        {
            let response = SaslAuthenticateResponse {
                error_code: Code::SASL_AUTHENTICATION_FAILED,
                error_message: Some(format!("Authentication failed: {refusal}")),
                ..Default::default()
            };
            self.send(header.encode_response(&response)).await?;
        }
        Err(Disconnect::LoginRefused(refusal))
    }

    async fn receive_message(
        &mut self,
        framing: Framing,
    ) -> Result<(Option<RequestHeader>, Bytes)> {
        match framing {
            Framing::Bare => Ok((None, self.receive_frame().await?)),
            Framing::InRequests => match self.receive(&[Api::SaslAuthenticate]).await? {
                (header, Request::SaslAuthenticate(it)) => Ok((Some(header), it.auth_bytes)),
                _ => Err(Disconnect::NoLogin),
            },
        }
    }

    async fn send_message(&mut self, header: Option<RequestHeader>, message: String) -> Result {
        let frame = match header {
            None => [&(message.len() as u32).to_be_bytes(), message.as_bytes()].concat(),
            Some(header) => header.encode_response(&SaslAuthenticateResponse {
                auth_bytes: message.into(),
                ..Default::default()
            }),
        };
        self.send(frame).await
    }

    /// Any other request is not even decoded, since that takes far more memory than its bytes.
    async fn receive(&mut self, expected: &[Api]) -> Result<(RequestHeader, Request)> {
        let frame = self.receive_frame().await?;
        if !expected.iter().any(|api| frame.starts_with(&api.key().to_be_bytes())) {
            return Err(Disconnect::NoLogin);
        }
        Ok(decode_request(frame).map(|it| (it.header, it.request))?)
    }

    async fn receive_frame(&mut self) -> Result<Bytes> {
        self.input.read_small(MAX_REQUEST_BYTES).await.map_err(|cause| match cause {
            Disconnect::TooLarge { .. } => Disconnect::NoLogin,
            cause => cause,
        })
    }

    async fn send(&mut self, frame: Vec<u8>) -> Result {
        self.output.write_all(&frame).await?;
        Ok(self.output.flush().await?)
    }
}
