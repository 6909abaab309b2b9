//! The server's side of the SASL mechanisms: from a client's messages to a guard.

use std::net::IpAddr;

use base64::prelude::{BASE64_STANDARD as BASE64, BASE64_URL_SAFE_NO_PAD, Engine};

use super::protocol::sasl::{ClientFinal, ClientFirst, Plain, SaslError};
use crate::model::Mechanism;
use crate::server::login::{Authenticator, LoginError};
use crate::server::service::{Challenge, Guard, random_bytes};

#[derive(Clone, Copy, Debug, thiserror::Error)]
pub enum Refusal {
    #[error(transparent)]
    Message(#[from] SaslError),
    #[error(transparent)]
    Login(#[from] LoginError),
}

/// What an exchange waits for.
pub enum Exchange {
    Plain,
    ScramFirst(Mechanism),
    ScramFinal(ScramState),
}

pub struct ScramState {
    challenge: Challenge,
    header: String,
    nonce: String,
    /// The first message of each side.
    so_far: String,
}

pub enum Progress {
    Continue(Exchange),
    Done(Guard),
}

impl Exchange {
    /// The mechanisms on offer, by name. PLAIN sends the password, so the path must be private.
    pub fn offers(is_private: bool) -> Vec<(String, Self)> {
        let scram =
            [Mechanism::Sha256, Mechanism::Sha512].map(|it| (it.to_string(), Self::ScramFirst(it)));
        scram.into_iter().chain(is_private.then(|| ("PLAIN".into(), Self::Plain))).collect()
    }

    /// Takes the client's next message, and returns the answer to it.
    pub async fn step(
        self,
        authenticator: &Authenticator,
        host: IpAddr,
        message: &[u8],
    ) -> Result<(String, Progress), Refusal> {
        match self {
            Self::Plain => {
                let Plain { user, password } = Plain::parse(message)?;
                let guard = authenticator.with_password(user, password.as_bytes(), host).await?;
                Ok((String::new(), Progress::Done(guard)))
            }
            Self::ScramFirst(mechanism) => {
                let ClientFirst { header, bare, user, nonce } = ClientFirst::parse(message)?;
                let challenge = authenticator.logins.challenge(&user, Some(mechanism), host);
                let nonce =
                    format!("{nonce}{}", BASE64_URL_SAFE_NO_PAD.encode(random_bytes::<24>()));
                let (salt, iterations) =
                    (BASE64.encode(&challenge.verifier.salt), challenge.verifier.iterations);
                let answer = format!("r={nonce},s={salt},i={iterations}");
                let (header, so_far) = (BASE64.encode(header), format!("{bare},{answer}"));
                let state = ScramState { challenge, header, nonce, so_far };
                Ok((answer, Progress::Continue(Self::ScramFinal(state))))
            }
            Self::ScramFinal(state) => {
                let ClientFinal { covered, header, nonce, proof } = ClientFinal::parse(message)?;
                // librdkafka before 2.6.1 puts its own nonce in front once more.
                let is_same = header == state.header && nonce.ends_with(&state.nonce);
                let proof =
                    BASE64.decode(proof).ok().filter(|_| is_same).ok_or(SaslError::Malformed)?;
                let exchange = format!("{},{covered}", state.so_far);
                let (guard, signature) =
                    authenticator.with_proof(&state.challenge, exchange.as_bytes(), &proof).await?;
                Ok((format!("v={}", BASE64.encode(signature)), Progress::Done(guard)))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Exchange;

    #[test]
    fn plain_is_offered_only_on_a_private_path() {
        let names =
            |is_private| Vec::from_iter(Exchange::offers(is_private).into_iter().map(|it| it.0));
        assert_eq!(names(false), ["SCRAM-SHA-256", "SCRAM-SHA-512"]);
        assert_eq!(names(true), ["SCRAM-SHA-256", "SCRAM-SHA-512", "PLAIN"]);
    }
}
