//! Bytes, times and places, as they are typed on the command line and in a query.

use std::fmt::{self, Display};
use std::str::FromStr;
use std::time::Duration;

use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::Offset;
use lastword::Seek;
use serde::de::{Error, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Makes a type a string in JSON, in a query and in the description, by `Display` and `FromStr`.
macro_rules! textual {
    ($type:ty, $example:literal) => {
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
                to.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
                let text = <super::Scalar as serde::Deserialize>::deserialize(from)?.0;
                text.parse().map_err(serde::de::Error::custom)
            }
        }

        impl utoipa::PartialSchema for $type {
            fn schema() -> utoipa::openapi::RefOr<utoipa::openapi::Schema> {
                let string =
                    utoipa::openapi::Object::builder().schema_type(utoipa::openapi::Type::String);
                string.examples([$example]).into()
            }
        }

        impl utoipa::ToSchema for $type {}
    };
}
pub(super) use textual;

/// A string, or a number or boolean that stands for its own text.
#[derive(Clone, Debug, Serialize)]
pub struct Scalar(pub String);

impl<'de> Deserialize<'de> for Scalar {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(untagged, expecting = "expected a string, a number or a boolean")]
        enum Any {
            Text(String),
            Number(serde_json::Number),
            Flag(bool),
        }
        Ok(Self(match Any::deserialize(from)? {
            Any::Text(text) => text,
            Any::Number(number) => number.to_string(),
            Any::Flag(flag) => flag.to_string(),
        }))
    }
}

/// A key or a prefix in a query, where it is percent-encoded and need not be UTF-8.
#[derive(Clone, Debug, Default)]
pub struct Binary(pub Vec<u8>);

impl From<&std::ffi::OsString> for Binary {
    fn from(argument: &std::ffi::OsString) -> Self {
        Self(argument.as_encoded_bytes().to_vec())
    }
}

impl Serialize for Binary {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_bytes(&self.0)
    }
}

impl<'de> Deserialize<'de> for Binary {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_bytes(Self::default())
    }
}

impl Visitor<'_> for Binary {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("percent-encoded bytes")
    }

    fn visit_bytes<E: Error>(self, bytes: &[u8]) -> Result<Self, E> {
        Ok(Self(bytes.to_vec()))
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Ttl(pub Duration);
textual!(Ttl, "30s");

impl FromStr for Ttl {
    type Err = lastword::Error;

    fn from_str(text: &str) -> lastword::Result<Self> {
        lastword::parse_duration(text).map(Self)
    }
}

impl Display for Ttl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}ms", self.0.as_millis())
    }
}

/// A point in time. An age counts back from the store's clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Moment {
    /// Milliseconds since 1970.
    At(i64),
    Ago(Duration),
}
textual!(Moment, "2024-05-01T12:00:00Z");

impl Moment {
    pub fn millis(self, now: i64) -> i64 {
        match self {
            Self::At(millis) => millis,
            Self::Ago(age) => now.saturating_sub(age.as_millis().try_into().unwrap_or(i64::MAX)),
        }
    }
}

impl FromStr for Moment {
    type Err = &'static str;

    /// A date or time with no offset is in UTC, so that it means the same on every machine.
    fn from_str(text: &str) -> Result<Self, &'static str> {
        let in_utc = || Offset::UTC.to_timestamp(text.parse::<DateTime>()?);
        if let Ok(millis) = text.parse() {
            Ok(Self::At(millis))
        } else if let Ok(time) = text.parse::<Timestamp>().or_else(|_| in_utc()) {
            Ok(Self::At(time.as_millisecond()))
        } else {
            lastword::parse_duration(text).map(Self::Ago).map_err(|_| {
                "expected a time such as 2024-05-01T12:00:00Z, a date such as 2024-05-01, \
                 milliseconds since 1970, or an age such as 2h"
            })
        }
    }
}

impl Display for Moment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::At(millis) => f.write_str(&crate::output::text::time(millis)),
            Self::Ago(age) => Ttl(age).fmt(f),
        }
    }
}

/// Where a reader starts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Place {
    #[default]
    Earliest,
    Latest,
    Offset(u64),
    Time(Moment),
}
textual!(Place, "earliest");

impl Place {
    pub fn seek(self, now: i64) -> Seek {
        match self {
            Self::Earliest => Seek::Earliest,
            Self::Latest => Seek::Latest,
            Self::Offset(offset) => Seek::Offset(offset),
            Self::Time(moment) => Seek::Time(moment.millis(now)),
        }
    }
}

impl FromStr for Place {
    type Err = &'static str;

    /// A bare number is an offset.
    fn from_str(text: &str) -> Result<Self, &'static str> {
        match (text, text.parse(), text.parse()) {
            ("earliest", ..) => Ok(Self::Earliest),
            ("latest", ..) => Ok(Self::Latest),
            (_, Ok(offset), _) => Ok(Self::Offset(offset)),
            (_, _, Ok(moment)) if !text.starts_with('-') => Ok(Self::Time(moment)),
            _ => Err(
                "expected earliest, latest, an offset, an RFC 3339 time, a date, or an age such as 2h",
            ),
        }
    }
}

impl Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Earliest => f.write_str("earliest"),
            Self::Latest => f.write_str("latest"),
            Self::Offset(offset) => offset.fmt(f),
            Self::Time(moment) => moment.fmt(f),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_an_instant_a_date_milliseconds_or_an_age() {
        let midnight = 1_714_521_600_000;
        let same = ["2024-05-01", "2024-05-01T02:00:00+02:00", "2024-05-01 00:00:00Z"];
        for text in same.into_iter().chain(["1714521600000", "2h"]) {
            assert_eq!(
                text.parse::<Moment>().unwrap().millis(midnight + 7_200_000),
                midnight,
                "{text}"
            );
        }
        for text in ["01/05/2024", "2024-02-30", "yesterday"] {
            assert!(text.parse::<Moment>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_time_or_a_place_means_the_same_after_it_was_sent_to_a_server() {
        for text in ["2024-05-01T12:00:00.123Z", "90m", "0", "-5", "9223372036854775807"] {
            let moment: Moment = text.parse().unwrap();
            assert_eq!(moment.to_string().parse(), Ok(moment));
        }
        for text in ["earliest", "latest", "1200", "1970-01-01T00:00:01Z", "1969-01-01", "2h"] {
            let place: Place = text.parse().unwrap();
            assert_eq!(place.to_string().parse(), Ok(place));
        }
    }
}
