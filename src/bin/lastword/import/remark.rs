//! What is said of a line that was read, but may not be what its writer meant.

use super::Sink;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Remark {
    EmptyKey,
    HeaderSkipped,
    HeaderStored,
    NullStored,
    EmptyValueStored,
    NoValueBase64,
}

impl Remark {
    fn text(self) -> &'static str {
        match self {
            Self::EmptyKey => "has an empty key; rows like it replace each other",
            Self::HeaderSkipped => "only names the columns; rows like it are skipped",
            Self::HeaderStored => "may repeat the header; rows like it are stored",
            Self::NullStored => {
                "has a value that may mean a delete, and is stored as text; see --null"
            }
            Self::EmptyValueStored => {
                "has an empty value, and is stored so; if it is a delete, pass --empty-deletes"
            }
            Self::NoValueBase64 => {
                "has an empty value, and is stored so; a value that is not UTF-8 is exported in \
                 a \"value_base64\" column, which this file lacks"
            }
        }
    }
}

/// Makes each remark once, for the first line that earns it.
#[derive(Default)]
pub struct Remarks(Vec<Remark>);

impl Remarks {
    pub fn make(&mut self, remark: Remark, line: u64, sink: &mut impl Sink) {
        if !self.0.contains(&remark) {
            self.0.push(remark);
            sink.note(format!("line {line} {}", remark.text()));
        }
    }
}
