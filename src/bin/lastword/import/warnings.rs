//! Warnings about a line that was accepted, but may not be what its writer meant.

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Warning {
    EmptyKey,
    HeaderSkipped,
    HeaderStored,
    NullStored,
    EmptyValueStored,
    NoValueBase64,
    TimeInSeconds,
}

impl Warning {
    /// Completes a sentence that starts with "line N".
    pub fn text(self) -> &'static str {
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
            Self::TimeInSeconds => "has a time in early 1970; times are milliseconds, not seconds",
        }
    }
}
