//! Times, offsets and settings as they are typed on the command line.

use std::time::Duration;

use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::Offset;
use lastword::Seek;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TimeArg {
    /// Milliseconds since 1970.
    At(i64),
    Ago(Duration),
}

impl TimeArg {
    pub fn millis(self, now: i64) -> i64 {
        match self {
            Self::At(millis) => millis,
            Self::Ago(age) => now.saturating_sub(age.as_millis().try_into().unwrap_or(i64::MAX)),
        }
    }
}

/// A date or time with no offset is in UTC, so that a command means the same on every machine.
pub fn time(text: &str) -> Result<TimeArg, &'static str> {
    let in_utc = || Offset::UTC.to_timestamp(text.parse::<DateTime>()?);
    if let Ok(millis) = text.parse() {
        Ok(TimeArg::At(millis))
    } else if let Ok(time) = text.parse::<Timestamp>().or_else(|_| in_utc()) {
        Ok(TimeArg::At(time.as_millisecond()))
    } else {
        lastword::parse_duration(text).map(TimeArg::Ago).map_err(|_| {
            "expected a time such as 2024-05-01T12:00:00Z, a date such as 2024-05-01, \
             milliseconds since 1970, or an age such as 2h"
        })
    }
}

/// Where a reader starts.
pub fn start(text: &str) -> Result<Seek, &'static str> {
    match text {
        "earliest" => Ok(Seek::Earliest),
        "latest" => Ok(Seek::Latest),
        _ => text.parse().map(Seek::Offset).map_err(|_| "expected earliest, latest or an offset"),
    }
}

pub type NameValue = (String, String);

pub fn setting(text: &str) -> Result<NameValue, String> {
    let (name, value) = header(text)?;
    Ok((name.trim().to_owned(), value.trim().to_owned()))
}

/// Unlike a setting, a header is data, so its spaces are kept.
pub fn header(text: &str) -> Result<NameValue, String> {
    let (name, value) = text.split_once('=').ok_or("expected NAME=VALUE")?;
    Ok((name.to_owned(), value.to_owned()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_an_instant_a_date_milliseconds_or_an_age() {
        let midnight = 1_714_521_600_000;
        let same = ["2024-05-01", "2024-05-01T02:00:00+02:00", "2024-05-01 00:00:00Z"];
        for text in same.into_iter().chain(["1714521600000", "2h"]) {
            assert_eq!(time(text).unwrap().millis(midnight + 7_200_000), midnight, "{text}");
        }
        for text in ["01/05/2024", "2024-02-30", "yesterday"] {
            assert!(time(text).is_err(), "{text}");
        }
    }
}
