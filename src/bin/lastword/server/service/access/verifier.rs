//! What is stored in place of a password: the salted keys of SCRAM (RFC 5802).
//!
//! As in Kafka and its clients, a password is hashed as its bytes, with no normalization.

use std::num::NonZeroU32;
use std::ops::RangeInclusive;
use std::sync::OnceLock;

use aws_lc_rs::{digest, hmac, pbkdf2, rand};
use serde::{Deserialize, Serialize};
use subtle::ConstantTimeEq;

use crate::model::Mechanism;
use crate::server::service::{Error, Result};

/// The counts that Kafka and its clients accept. A password that is given here gets the highest.
const ITERATIONS: RangeInclusive<u32> = 4096..=16384;
const SALT_BYTES: usize = 32;
const MAX_SALT_BYTES: usize = 256;

/// It has no `Debug`, so that it cannot reach a log.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Verifier {
    pub mechanism: Mechanism,
    pub iterations: NonZeroU32,
    #[serde(with = "base64_text")]
    pub salt: Vec<u8>,
    #[serde(with = "base64_text")]
    stored_key: Vec<u8>,
    #[serde(with = "base64_text")]
    server_key: Vec<u8>,
    /// A keyed hash of the password, once a caller has given it, so that the next need not wait for
    /// all the iterations.
    #[serde(skip)]
    known: OnceLock<(hmac::Key, hmac::Tag)>,
}

impl Verifier {
    pub(super) fn of_password(mechanism: Mechanism, password: &[u8]) -> Self {
        let (salt, iterations) = (random_bytes::<SALT_BYTES>(), default_iterations());
        Self::new(mechanism, iterations, &salt, &salted(mechanism, iterations, &salt, password))
    }

    /// For a client that has salted the password itself.
    pub fn of_salted_password(
        mechanism: Mechanism,
        iterations: u32,
        salt: &[u8],
        salted_password: &[u8],
    ) -> Result<Self> {
        let (least, most) = ITERATIONS.into_inner();
        let allowed = NonZeroU32::new(iterations).filter(|it| ITERATIONS.contains(&it.get()));
        let Some(iterations) = allowed else {
            return Err(Error::invalid(format_args!("iterations must be from {least} to {most}")));
        };
        if !(1..=MAX_SALT_BYTES).contains(&salt.len()) {
            return Err(Error::invalid(format_args!("a salt has 1 to {MAX_SALT_BYTES} bytes")));
        }
        let bytes = hash(mechanism).output_len();
        if salted_password.len() != bytes {
            let text = format_args!("a salted password of {mechanism} has {bytes} bytes");
            return Err(Error::invalid(text));
        }
        Ok(Self::new(mechanism, iterations, salt, salted_password))
    }

    /// One that nobody can meet, for a user who does not exist. It follows from `seed`, so that it
    /// is as steady as a real one.
    pub(super) fn decoy(mechanism: Mechanism, secret: &[u8], seed: &str) -> Self {
        let salt = &sign(mechanism, secret, seed.as_bytes()).as_ref()[..SALT_BYTES].to_vec();
        // No key has an empty hash.
        Self { stored_key: Vec::new(), ..Self::new(mechanism, default_iterations(), salt, salt) }
    }

    fn new(mechanism: Mechanism, iterations: NonZeroU32, salt: &[u8], salted: &[u8]) -> Self {
        let client_key = sign(mechanism, salted, b"Client Key");
        Self {
            mechanism,
            iterations,
            salt: salt.into(),
            stored_key: digest::digest(hash(mechanism), client_key.as_ref()).as_ref().into(),
            server_key: sign(mechanism, salted, b"Server Key").as_ref().into(),
            known: OnceLock::new(),
        }
    }

    pub(super) fn is_copy_of(&self, other: &Self) -> bool {
        (self.mechanism, &self.salt, &self.server_key)
            == (other.mechanism, &other.salt, &other.server_key)
    }

    /// It differs for each password, and is the same for a name's decoys.
    pub fn fingerprint(&self) -> impl std::hash::Hash {
        &self.server_key
    }

    /// Whether [`Self::accepts_password`] has accepted this password before. It is quick.
    pub(super) fn remembers(&self, password: &[u8]) -> bool {
        self.known.get().is_some_and(|(key, tag)| hmac::verify(key, password, tag.as_ref()).is_ok())
    }

    /// It takes some milliseconds.
    pub(super) fn accepts_password(&self, password: &[u8]) -> bool {
        let salted = salted(self.mechanism, self.iterations, &self.salt, password);
        let is_right = self.is_client_key(sign(self.mechanism, &salted, b"Client Key").as_ref());
        if is_right {
            let key = hmac::Key::new(hmac::HMAC_SHA256, &random_bytes::<32>());
            self.known.get_or_init(|| (key.clone(), hmac::sign(&key, password)));
        }
        is_right
    }

    /// If `proof` is the client's for this exchange, returns the server's own.
    pub(super) fn accepts_proof(&self, exchange: &[u8], proof: &[u8]) -> Option<Vec<u8>> {
        let signature = sign(self.mechanism, &self.stored_key, exchange);
        let client_key = Vec::from_iter(proof.iter().zip(signature.as_ref()).map(|(a, b)| a ^ b));
        let is_right = proof.len() == signature.as_ref().len() && self.is_client_key(&client_key);
        is_right.then(|| sign(self.mechanism, &self.server_key, exchange).as_ref().into())
    }

    fn is_client_key(&self, key: &[u8]) -> bool {
        digest::digest(hash(self.mechanism), key).as_ref().ct_eq(&self.stored_key).into()
    }
}

pub fn random_bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    rand::fill(&mut bytes).expect("the system gives random bytes");
    bytes
}

fn default_iterations() -> NonZeroU32 {
    NonZeroU32::new(*ITERATIONS.end()).expect("it is not zero")
}

fn algorithms(mechanism: Mechanism) -> (hmac::Algorithm, pbkdf2::Algorithm) {
    match mechanism {
        Mechanism::Sha256 => (hmac::HMAC_SHA256, pbkdf2::PBKDF2_HMAC_SHA256),
        Mechanism::Sha512 => (hmac::HMAC_SHA512, pbkdf2::PBKDF2_HMAC_SHA512),
    }
}

fn hash(mechanism: Mechanism) -> &'static digest::Algorithm {
    algorithms(mechanism).0.digest_algorithm()
}

fn sign(mechanism: Mechanism, key: &[u8], message: &[u8]) -> hmac::Tag {
    hmac::sign(&hmac::Key::new(algorithms(mechanism).0, key), message)
}

fn salted(mechanism: Mechanism, iterations: NonZeroU32, salt: &[u8], password: &[u8]) -> Vec<u8> {
    let mut salted = vec![0; hash(mechanism).output_len()];
    pbkdf2::derive(algorithms(mechanism).1, iterations, salt, password, &mut salted);
    salted
}

mod base64_text {
    use base64::prelude::{BASE64_STANDARD, Engine};
    use serde::{Deserialize, Deserializer, Serializer, de::Error};

    pub fn serialize<S: Serializer>(bytes: &[u8], to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str(&BASE64_STANDARD.encode(bytes))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<u8>, D::Error> {
        BASE64_STANDARD.decode(String::deserialize(from)?).map_err(D::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_password_that_was_accepted_is_remembered() {
        for mechanism in [Mechanism::Sha256, Mechanism::Sha512] {
            let verifier = Verifier::of_password(mechanism, b"right");
            assert!(!verifier.remembers(b"right"));
            assert!(!verifier.accepts_password(b"wrong") && !verifier.remembers(b"wrong"));
            assert!(verifier.accepts_password(b"right") && verifier.remembers(b"right"));
            assert!(!verifier.remembers(b"wrong"));
        }
    }

    #[test]
    fn a_decoy_has_a_steady_salt_of_its_own_and_looks_like_a_real_verifier() {
        let decoy = |name| Verifier::decoy(Mechanism::Sha512, b"secret", name);
        let real = Verifier::of_password(Mechanism::Sha512, b"right");
        assert!(decoy("a").salt == decoy("a").salt && decoy("a").salt != decoy("b").salt);
        assert_eq!(
            (decoy("a").salt.len(), decoy("a").iterations),
            (real.salt.len(), real.iterations)
        );
    }
}
