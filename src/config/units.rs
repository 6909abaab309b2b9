//! Sizes and lengths of time as text, for settings and for a host's own options.

use std::time::Duration;

use crate::error::{Error, Result};

pub(super) const EXPECTED_SIZE: &str = "a number of bytes, or a size such as 64MiB";
pub(super) const EXPECTED_TIME: &str =
    "a number of milliseconds, or a time such as 10s, 5m, 1h30m or 7d";

/// The spellings of a unit, and how many of the smallest unit it has.
type Unit = (&'static [&'static str], u64);

const SIZES: [Unit; 9] = [
    (&["B"], 1),
    (&["KB", "K"], 1_000),
    (&["MB", "M"], 1_000_000),
    (&["GB", "G"], 1_000_000_000),
    (&["TB", "T"], 1_000_000_000_000),
    (&["KiB", "Ki"], 1 << 10),
    (&["MiB", "Mi"], 1 << 20),
    (&["GiB", "Gi"], 1 << 30),
    (&["TiB", "Ti"], 1 << 40),
];

const TIMES: [Unit; 6] = [
    (&["w", "wk", "wks", "week", "weeks"], 604_800_000),
    (&["d", "day", "days"], 86_400_000),
    (&["h", "hr", "hrs", "hour", "hours"], 3_600_000),
    (&["m", "min", "mins", "minute", "minutes"], 60_000),
    (&["s", "sec", "secs", "second", "seconds"], 1_000),
    (&["ms", "msec", "msecs", "millis", "millisecond", "milliseconds"], 1),
];

/// Reads a size as settings do: bytes, or a number with a unit in any case, such as `64MiB` or
/// `1.5 GB`. What comes to less than a whole byte is dropped.
///
/// ```
/// assert_eq!(lastword::parse_size("1.5KiB")?, 1536);
/// # Ok::<(), lastword::Error>(())
/// ```
pub fn parse_size(text: &str) -> Result<u64> {
    size(text.trim()).ok_or_else(|| Error::invalid(format!("expected {EXPECTED_SIZE}")))
}

/// Reads a length of time as settings do: milliseconds, or numbers with units from the largest
/// down, such as `1.5s`, `1h30m` or `2 days`. It must come to whole milliseconds.
///
/// ```
/// assert_eq!(lastword::parse_duration("1h30m")?.as_secs(), 5400);
/// # Ok::<(), lastword::Error>(())
/// ```
pub fn parse_duration(text: &str) -> Result<Duration> {
    let time = millis(text.trim()).map(Duration::from_millis);
    time.ok_or_else(|| Error::invalid(format!("expected {EXPECTED_TIME}")))
}

fn size(text: &str) -> Option<u64> {
    text.parse().ok().or_else(|| {
        let (quantity, rest) = Quantity::split(text, &SIZES)?;
        rest.is_empty().then_some(quantity.amount)
    })
}

fn millis(mut text: &str) -> Option<u64> {
    if let Ok(millis) = text.parse() {
        return Some(millis);
    }
    let (mut total, mut units) = (0u64, &TIMES[..]);
    loop {
        let (quantity, rest) =
            Quantity::split(text, units).filter(|(quantity, _)| quantity.is_exact)?;
        // Other programs use a capital M for months. Taking it for minutes would drop data early.
        if text.strip_suffix(rest)?.ends_with('M') {
            return None;
        }
        total = total.checked_add(quantity.amount)?;
        if rest.is_empty() {
            return Some(total);
        }
        (text, units) = (rest.trim_start_matches([',', ' ']), &units[quantity.unit + 1..]);
    }
}

/// A number and its unit.
struct Quantity {
    /// In the smallest unit, rounded down.
    amount: u64,
    is_exact: bool,
    /// The unit's index in its table.
    unit: usize,
}

impl Quantity {
    /// The term at the start of `text`, and what follows it.
    fn split<'a>(text: &'a str, units: &[Unit]) -> Option<(Self, &'a str)> {
        let (number, rest) = split_while(text, |c| c.is_ascii_digit() || c == '.');
        let (name, rest) = split_while(rest.trim_start(), |c| c.is_ascii_alphabetic());
        let is_named = |(names, _): &Unit| names.iter().any(|it| it.eq_ignore_ascii_case(name));
        let unit = units.iter().position(is_named)?;
        let scale = units[unit].1;
        // The smallest unit has no fractions, and the point in `60.000 ms` may group thousands.
        let (whole, fraction) =
            number.split_once('.').filter(|_| scale > 1).unwrap_or((number, ""));
        let divisor = 10u128.checked_pow(u32::try_from(fraction.len()).ok()?)?;
        let scaled =
            format!("{whole}{fraction}").parse::<u128>().ok()?.checked_mul(scale.into())?;
        let amount = u64::try_from(scaled / divisor).ok()?;
        Some((Self { amount, is_exact: scaled.is_multiple_of(divisor), unit }, rest))
    }
}

fn split_while(text: &str, wanted: fn(char) -> bool) -> (&str, &str) {
    text.split_at(text.find(|c| !wanted(c)).unwrap_or(text.len()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_milliseconds_or_has_units_from_the_largest_down() {
        let same = ["5400000", "90m", "90 MIN", "1.5h", "1h30m", "1 hour, 30 minutes", "1h29m60s"];
        for text in same {
            assert_eq!(parse_duration(text).unwrap(), Duration::from_secs(5400), "{text}");
        }
        let malformed = ["", "-1s", "soon", "1 month", "1h30", "30m1h", "1h1h", "1h,", "1,5h", "h"];
        let inexact = ["60.000", "60.000ms", "0.0001s", "1.2.3s", "99999999999999999999d"];
        for text in malformed.into_iter().chain(inexact) {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_capital_m_is_not_taken_for_minutes() {
        assert!(["1M", "6 M", "1M15s"].into_iter().all(|text| parse_duration(text).is_err()));
        assert_eq!(parse_duration("1MS").unwrap(), Duration::from_millis(1));
    }

    #[test]
    fn a_size_is_bytes_or_has_one_unit() {
        let cases = [("4096", 4096), ("64MiB", 64 << 20), ("64mi", 64 << 20), ("2 k", 2000)];
        for (text, bytes) in cases.into_iter().chain([("1.5GB", 1_500_000_000), ("1.1KiB", 1126)]) {
            assert_eq!(parse_size(text).unwrap(), bytes, "{text}");
        }
        for text in ["", "big", "-1", "4.096", "4.096B", "1,5MB", "1MiB1KiB", "99999999TiB"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }
}
