//! Settings' values as text.

use std::fmt::Display;
use std::marker::PhantomData;
use std::ops::RangeInclusive;
use std::time::Duration;

use super::units;
use crate::error::{Error, Result};

/// How one type of value is parsed from text and printed.
pub(super) trait Form {
    type Value;
    fn parse(text: &str) -> Option<Self::Value>;
    fn show(value: &Self::Value) -> String;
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

pub(super) struct Size;

impl Form for Size {
    type Value = u64;

    fn parse(text: &str) -> Option<u64> {
        units::parse_size(text).ok()
    }

    fn show(value: &u64) -> String {
        value.to_string()
    }

    fn expected() -> String {
        units::EXPECTED_SIZE.into()
    }
}

pub(super) struct Time;

impl Form for Time {
    type Value = Duration;

    fn parse(text: &str) -> Option<Duration> {
        units::parse_duration(text).ok()
    }

    fn show(value: &Duration) -> String {
        super::millis(*value).to_string()
    }

    fn expected() -> String {
        units::EXPECTED_TIME.into()
    }
}

/// A limit that can be lifted, with `none` or with Kafka's `-1`.
pub(super) struct OrNone<F>(PhantomData<F>);

impl<F: Form> Form for OrNone<F> {
    type Value = Option<F::Value>;

    fn parse(text: &str) -> Option<Self::Value> {
        if text == "-1" || text.eq_ignore_ascii_case("none") {
            Some(None)
        } else {
            F::parse(text).map(Some)
        }
    }

    fn show(value: &Self::Value) -> String {
        value.as_ref().map_or_else(|| "none".into(), F::show)
    }

    fn expected() -> String {
        format!("{}, or none", F::expected())
    }
}

macro_rules! plain {
    ($($type:ty => $expected:literal),*) => {$(
        impl Form for $type {
            type Value = Self;

            fn parse(text: &str) -> Option<Self> {
                text.to_ascii_lowercase().parse().ok()
            }

            fn show(value: &Self) -> String {
                value.to_string()
            }

            fn expected() -> String {
                $expected.into()
            }
        }
    )*};
}

plain!(u32 => "a whole number", f64 => "a number from 0 to 1", bool => "true or false");

/// A value that is one of a few words.
pub(super) trait Word: Copy + PartialEq + 'static {
    const WORDS: &[(&str, Self)];
    /// Other spellings that are understood but never shown.
    const ALSO: &[(&str, Self)] = &[];
}

pub(super) struct OneOf<W>(PhantomData<W>);

impl<W: Word> Form for OneOf<W> {
    type Value = W;

    fn parse(text: &str) -> Option<W> {
        let text = text.replace(' ', "");
        let mut words = W::WORDS.iter().chain(W::ALSO);
        words.find(|(word, _)| word.eq_ignore_ascii_case(&text)).map(|(_, value)| *value)
    }

    fn show(value: &W) -> String {
        W::WORDS.iter().filter(|(_, meaning)| meaning == value).map(|(word, _)| *word).collect()
    }

    fn expected() -> String {
        let words: Vec<_> = W::WORDS.iter().map(|(word, _)| format!("{word:?}")).collect();
        format!("one of {}", words.join(", "))
    }
}
