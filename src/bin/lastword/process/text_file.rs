//! Small files that people write or paste together: passwords, certificates and keys.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;
use rustls::pki_types::{CertificateDer, pem::PemObject};

use super::failure::{Failure, Result};

/// More than a bundle of all public authorities takes.
const MAX_BYTES: u64 = 4 << 20;

/// The text, without a byte-order mark.
pub fn decode(bytes: impl Read) -> io::Result<String> {
    let mut decoder = DecodeReaderBytesBuilder::new();
    io::read_to_string(decoder.utf8_passthru(true).strip_bom(true).build(bytes.take(MAX_BYTES)))
}

pub fn read(path: &Path) -> Result<String> {
    let text = File::open(path).and_then(decode);
    text.map_err(|error| Failure::usage(format!("cannot read {} as text: {error}", path.display())))
}

/// All that a PEM file has, and at least one.
pub fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let text = read(path)?;
    let all: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(text.as_bytes()).collect();
    let invalid = || Failure::usage("it has no certificate in PEM form, or a broken one");
    all.ok().filter(|all| !all.is_empty()).ok_or_else(|| invalid().at(path.display()))
}
