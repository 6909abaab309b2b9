//! Any bytes as a client's message in SASL, which is read before anybody has logged in: no panic,
//! and what is parsed stands in the message where the mechanism says.

#![no_main]

#[path = "../../src/bin/lastword/server/kafka/protocol/sasl.rs"]
mod sasl;

use libfuzzer_sys::fuzz_target;

use sasl::{ClientFinal, ClientFirst, Plain};

fuzz_target!(|bytes: &[u8]| {
    if let Ok(Plain { user, password }) = Plain::parse(bytes) {
        let both = format!("\0{user}\0{password}");
        assert!(bytes == both.as_bytes() || bytes == format!("{user}{both}").as_bytes());
        assert!(!user.contains('\0') && !password.contains('\0'));
    }
    if let Ok(ClientFirst { header, bare, user, nonce }) = ClientFirst::parse(bytes) {
        assert_eq!(format!("{header}{bare}").as_bytes(), bytes);
        let name = user.replace('=', "=3D").replace(',', "=2C");
        assert!(bare.starts_with(&format!("n={name},r={nonce}")) && !nonce.contains(','));
        assert!([",,".into(), format!(",a={name},")].contains(&header[1..].to_owned()));
    }
    if let Ok(ClientFinal { covered, header, nonce, proof }) = ClientFinal::parse(bytes) {
        assert_eq!(format!("{covered},p={proof}").as_bytes(), bytes);
        assert!(covered.starts_with(&format!("c={header},r={nonce}")));
    }
});
