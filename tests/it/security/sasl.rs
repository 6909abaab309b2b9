//! The client's side of SASL.

use aws_lc_rs::{digest, hmac, pbkdf2};
use base64::prelude::{BASE64_STANDARD as BASE64, Engine};

use super::*;

pub const SCRAM: [&str; 2] = ["SCRAM-SHA-256", "SCRAM-SHA-512"];
pub const MECHANISMS: [&str; 3] = [SCRAM[0], SCRAM[1], "PLAIN"];

fn algorithms(mechanism: &str) -> (hmac::Algorithm, pbkdf2::Algorithm) {
    match mechanism {
        "SCRAM-SHA-256" => (hmac::HMAC_SHA256, pbkdf2::PBKDF2_HMAC_SHA256),
        _ => (hmac::HMAC_SHA512, pbkdf2::PBKDF2_HMAC_SHA512),
    }
}

pub fn salted(mechanism: &str, password: &str, salt: &[u8], iterations: u32) -> Vec<u8> {
    let (signing, hashing) = algorithms(mechanism);
    let mut salted = vec![0; signing.digest_algorithm().output_len()];
    pbkdf2::derive(hashing, iterations.try_into().unwrap(), salt, password.as_bytes(), &mut salted);
    salted
}

pub fn handshake(client: &mut Kafka, mechanism: &str) -> SaslHandshakeResponse {
    client.call(SaslHandshakeRequest { mechanism: mechanism.into() })
}

pub fn exchange(client: &mut Kafka, message: &str) -> Result<String, Code> {
    let answer = client.call(SaslAuthenticateRequest { auth_bytes: message.to_owned().into() });
    let text = String::from_utf8(answer.auth_bytes.into()).unwrap();
    (answer.error_code == Code::NONE).then_some(text).ok_or(answer.error_code)
}

/// SCRAM's final message, and the answer by which the server proves itself.
pub fn prove(mechanism: &str, password: &str, bare: &str, challenge: &str) -> (String, String) {
    let [nonce, salt, iterations] = Vec::from_iter(challenge.split(','))[..] else { panic!() };
    let salt = BASE64.decode(&salt[2..]).unwrap();
    let salted = salted(mechanism, password, &salt, iterations[2..].parse().unwrap());
    let algorithm = algorithms(mechanism).0;
    let sign =
        |key: &[u8], text: &str| hmac::sign(&hmac::Key::new(algorithm, key), text.as_bytes());
    let (covered, key) = (format!("c=biws,{nonce}"), sign(&salted, "Client Key"));
    let all = format!("{bare},{challenge},{covered}");
    let signature = sign(digest::digest(algorithm.digest_algorithm(), key.as_ref()).as_ref(), &all);
    let proof = Vec::from_iter(key.as_ref().iter().zip(signature.as_ref()).map(|(a, b)| a ^ b));
    let own = sign(sign(&salted, "Server Key").as_ref(), &all);
    (format!("{covered},p={}", BASE64.encode(proof)), format!("v={}", BASE64.encode(own)))
}

/// Runs a mechanism, whose messages `send` carries.
pub fn run(
    mechanism: &str,
    user: &str,
    password: &str,
    mut send: impl FnMut(&str) -> Result<String, Code>,
) -> Result<(), Code> {
    if mechanism == "PLAIN" {
        return send(&format!("\0{user}\0{password}")).map(drop);
    }
    let bare = format!("n={},r=nonce", user.replace('=', "=3D").replace(',', "=2C"));
    let (proof, expected) = prove(mechanism, password, &bare, &send(&format!("n,,{bare}"))?);
    send(&proof).map(|answer| assert_eq!(answer, expected))
}

pub fn log_in(client: &mut Kafka, mechanism: &str, user: &str, password: &str) -> Result<(), Code> {
    assert_eq!(handshake(client, mechanism).error_code, Code::NONE);
    run(mechanism, user, password, |message| exchange(client, message))
}
