//! Settings' values as text.

use std::convert::identity;
use std::fmt::Display;
use std::marker::PhantomData;
use std::ops::RangeInclusive;
use std::time::Duration;

use super::units;
use crate::error::{Error, Result};

/// How one type of value is parsed from text and printed.
pub(super) trait ValueFormat {
    type Value;
    fn parse(text: &str) -> Option<Self::Value>;
    fn format(value: &Self::Value) -> String;
    fn expected() -> String;
}

pub(super) fn bad_value(name: &str, value: &str, expected: &str) -> Error {
    Error::invalid(format!("{name} cannot be {value:?}: it takes {expected}"))
}

pub(super) fn unknown_name(name: &str, valid: &[&str]) -> Error {
    Error::invalid(format!("unknown setting {name:?}; the settings are {}", valid.join(", ")))
}

pub(super) fn within<T: PartialOrd + Display>(
    name: &str,
    value: T,
    range: RangeInclusive<T>,
) -> Result<()> {
    if range.contains(&value) {
        return Ok(());
    }
    let (low, high) = range.into_inner();
    Err(Error::invalid(format!("{name} cannot be {value}: it takes {low} to {high}")))
}

/// A limit that can be lifted, with `none` or with Kafka's `-1`.
pub(super) struct OrNone<F>(PhantomData<F>);

impl<F: ValueFormat> ValueFormat for OrNone<F> {
    type Value = Option<F::Value>;

    fn parse(text: &str) -> Option<Self::Value> {
        let is_none = text == "-1" || text.eq_ignore_ascii_case("none");
        if is_none { Some(None) } else { F::parse(text).map(Some) }
    }

    fn format(value: &Self::Value) -> String {
        value.as_ref().map_or_else(|| "none".into(), F::format)
    }

    fn expected() -> String {
        format!("{}, or none", F::expected())
    }
}

/// Implements [`ValueFormat`] from a parser, a conversion for printing, and a description.
macro_rules! value_format {
    ($format:ty => $value:ty, $parse:expr, $printable:expr, $expected:expr) => {
        impl ValueFormat for $format {
            type Value = $value;

            fn parse(text: &str) -> Option<$value> {
                $parse(text).ok()
            }

            fn format(value: &$value) -> String {
                $printable(*value).to_string()
            }

            fn expected() -> String {
                $expected.into()
            }
        }
    };
}

pub(super) struct Size;
pub(super) struct Millis;

value_format!(Size => u64, units::parse_size, identity, units::EXPECTED_SIZE);
value_format!(Millis => Duration, units::parse_duration, super::millis, units::EXPECTED_TIME);
value_format!(u32 => u32, str::parse, identity, "a whole number");
value_format!(f64 => f64, str::parse, identity, "a number from 0 to 1");
value_format!(bool => bool, |it: &str| it.to_ascii_lowercase().parse(), identity, "true or false");

/// A value that is one of a few words.
pub(super) trait Keyword: Copy + PartialEq + 'static {
    const WORDS: &[(&str, Self)];
    /// Other spellings that are understood but never shown.
    const ALIASES: &[(&str, Self)] = &[];
}

impl<W: Keyword> ValueFormat for W {
    type Value = W;

    fn parse(text: &str) -> Option<W> {
        let text = text.replace(' ', "");
        let mut words = W::WORDS.iter().chain(W::ALIASES);
        words.find(|(word, _)| word.eq_ignore_ascii_case(&text)).map(|(_, value)| *value)
    }

    fn format(value: &W) -> String {
        W::WORDS.iter().filter(|(_, meaning)| meaning == value).map(|(word, _)| *word).collect()
    }

    fn expected() -> String {
        let words: Vec<_> = W::WORDS.iter().map(|(word, _)| format!("{word:?}")).collect();
        format!("one of {}", words.join(", "))
    }
}
