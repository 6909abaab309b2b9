//! What clients send inside SASL: PLAIN (RFC 4616) and SCRAM (RFC 5802).
//!
//! No error quotes its input, which may hold a password.

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SaslError {
    #[error("the message is not one of the mechanism that was chosen")]
    Malformed,
    #[error("a client cannot act as another user than the one that it logs in as")]
    OtherUser,
    #[error("channel binding, delegation tokens and mandatory extensions are not supported")]
    Unsupported,
}

use SaslError::*;

/// `authzid NUL user NUL password`
pub struct Plain<'a> {
    pub user: &'a str,
    pub password: &'a str,
}

impl<'a> Plain<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, SaslError> {
        let parts = Vec::from_iter(text(bytes)?.splitn(4, '\0'));
        match parts[..] {
            [acting, user, _] if !acting.is_empty() && acting != user => Err(OtherUser),
            [_, user, password] => Ok(Self { user, password }),
            _ => Err(Malformed),
        }
    }
}

/// `n,[a=authzid],n=user,r=nonce[,extensions]`
pub struct ClientFirst<'a> {
    /// Up to its second comma. The final message must repeat it.
    pub header: &'a str,
    /// The rest, which the proofs cover.
    pub bare: &'a str,
    pub user: String,
    pub nonce: &'a str,
}

impl<'a> ClientFirst<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, SaslError> {
        let whole = text(bytes)?;
        let [binding, acting, bare] = Vec::from_iter(whole.splitn(3, ','))[..] else {
            return Err(Malformed);
        };
        let is_token = bare.split(',').any(|it| it == "tokenauth=true");
        if binding.starts_with("p=") || bare.starts_with("m=") || is_token {
            return Err(Unsupported);
        }
        let mut attributes = bare.split(',');
        let (name, nonce) = (value(attributes.next(), "n=")?, value(attributes.next(), "r=")?);
        if !matches!(binding, "n" | "y") || !nonce.bytes().all(|it| it.is_ascii_graphic()) {
            return Err(Malformed);
        }
        if !acting.is_empty() && value(Some(acting), "a=")? != name {
            return Err(OtherUser);
        }
        Ok(Self { header: &whole[..whole.len() - bare.len()], bare, user: unescape(name)?, nonce })
    }
}

/// `c=header,r=nonce[,extensions],p=proof`, where the header and the proof are in base64.
pub struct ClientFinal<'a> {
    /// All that comes before the proof, which covers it.
    pub covered: &'a str,
    pub header: &'a str,
    pub nonce: &'a str,
    pub proof: &'a str,
}

impl<'a> ClientFinal<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, SaslError> {
        let (covered, proof) = text(bytes)?.rsplit_once(',').ok_or(Malformed)?;
        let mut attributes = covered.split(',');
        let (header, nonce) = (value(attributes.next(), "c=")?, value(attributes.next(), "r=")?);
        Ok(Self { covered, header, nonce, proof: value(Some(proof), "p=")? })
    }
}

fn text(bytes: &[u8]) -> Result<&str, SaslError> {
    str::from_utf8(bytes).or(Err(Malformed))
}

fn value<'a>(attribute: Option<&'a str>, name: &str) -> Result<&'a str, SaslError> {
    attribute.and_then(|it| it.strip_prefix(name)).filter(|it| !it.is_empty()).ok_or(Malformed)
}

/// A comma and an equals sign stand in a name as `=2C` and `=3D`.
fn unescape(name: &str) -> Result<String, SaslError> {
    let mut parts = name.split('=');
    let first = parts.next().unwrap_or_default().to_owned();
    parts.try_fold(first, |name, part| match part.split_at_checked(2) {
        Some(("2C", rest)) => Ok(name + "," + rest),
        Some(("3D", rest)) => Ok(name + "=" + rest),
        _ => Err(Malformed),
    })
}
