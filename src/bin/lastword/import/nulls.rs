//! Decides which text means a tombstone, in formats that cannot spell null.

use super::{ImportOptions, excerpt};

/// What tools print in place of a null.
pub const NULL_WORDS: [&str; 2] = ["null", "NULL"];

pub struct Nulls<'a> {
    null: Option<&'a str>,
    ambiguous: &'a [&'a str],
    empty_deletes: bool,
}

impl<'a> Nulls<'a> {
    /// The format spells null as `null`, and each of `ambiguous` may be a null or a value.
    /// `--null` and `--no-null` override both.
    pub fn new(
        options: &'a ImportOptions,
        null: Option<&'a str>,
        ambiguous: &'a [&'a str],
    ) -> Self {
        let has_flag = options.null.is_some() || options.no_null;
        let (null, ambiguous) =
            if has_flag { (options.null.as_deref(), &[][..]) } else { (null, ambiguous) };
        Self { null, ambiguous, empty_deletes: options.empty_deletes }
    }

    pub fn is_null(&self, text: &[u8]) -> bool {
        self.null.is_some_and(|null| null.as_bytes() == text)
    }

    /// Whether a message with this value is a tombstone.
    pub fn is_tombstone(&self, value: &[u8]) -> Result<bool, String> {
        if self.is_null(value) || (value.is_empty() && self.empty_deletes) {
            return Ok(true);
        }
        let trimmed = value.trim_ascii();
        if trimmed.len() < value.len() && !trimmed.is_empty() && self.is_null(trimmed) {
            return Err(format!(
                "the value {} would be a tombstone without its spaces; remove them, or if it is \
                 text, pass --no-null or name another --null",
                excerpt(value)
            ));
        }
        let flag = match self.ambiguous.iter().find(|text| text.as_bytes() == value) {
            None => return Ok(false),
            Some(&"") => "--empty-deletes".to_owned(),
            Some(text) => format!("--null {text}"),
        };
        Err(format!(
            "the value is {}, which is how Kafka's tools print a tombstone; pass {flag} to delete \
             such keys, or --no-null to store the text",
            excerpt(value)
        ))
    }
}
