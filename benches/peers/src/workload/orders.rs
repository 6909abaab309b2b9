//! E's keys and values: tenants' orders, as JSON.

use std::ops::RangeInclusive;
use std::sync::LazyLock;

use super::mix;

pub const KEY_LEN: usize = 24;
const VALUE_LENS: RangeInclusive<usize> = 80..=220;
/// The length of what a tenant's keys share, up to its slash.
pub const PREFIX_LEN: usize = 14;
pub const ORDERS_PER_TENANT: u64 = 100;
const TENANTS: u64 = 1_000_000;

/// So many that no compressor's window holds one twice.
const RECORDS: usize = 131_071;

const STATES: [&str; 6] = ["new", "paid", "packed", "shipped", "delivered", "returned"];
const WORDS: &str = "leave at the front back side door gate desk with neighbour porter please ring \
    bell twice call before after delivery noon weekend only fragile gift wrap no invoice second \
    third floor flat office closed monday friday keep dry cold upright urgent replace damaged item \
    customer asked for blue black large small size refund pending address changed code parcel";

/// The records end to end, so that a writer reads them in order, and where each starts.
struct Pool {
    bytes: Vec<u8>,
    starts: Vec<usize>,
}

static POOL: LazyLock<Pool> = LazyLock::new(|| {
    let words: Vec<_> = WORDS.split(' ').collect();
    let mut pool = Pool { bytes: Vec::new(), starts: vec![0] };
    for number in 0..RECORDS {
        pool.bytes.extend(record(number as u64, &words).as_bytes());
        pool.starts.push(pool.bytes.len());
    }
    pool
});

/// It begins and ends with a number, since a digest looks at the ends.
fn record(number: u64, words: &[&str]) -> String {
    let mut state = mix(number);
    let mut below = |bound: usize| {
        state = mix(state);
        state as usize % bound
    };
    let len = VALUE_LENS.start() + below(VALUE_LENS.end() - VALUE_LENS.start() + 1);
    let (id, status) = (10_000_000 + below(90_000_000), STATES[below(STATES.len())]);
    let (units, cents) = (below(2000), below(100));
    let mut text = format!(r#"{{"id":{id},"status":"{status}","total":{units}.{cents:02}"#);
    let end = format!(r#","ts":{}}}"#, 1_700_000_000 + below(30_000_000));
    let (note, room) = (r#","note":""#, len - end.len() - 1);
    for field in [
        format!(r#","customer":"c-{:08x}""#, below(1 << 32)),
        format!(r#","sku":"SKU-{:05}","quantity":{}"#, below(100_000), 1 + below(12)),
        format!(r#","currency":"{}""#, ["USD", "EUR", "GBP", "JPY"][below(4)]),
    ] {
        if text.len() + field.len() + note.len() <= room {
            text += &field;
        }
    }
    text += note;
    while text.len() < room {
        text.extend([words[below(words.len())], " "]);
    }
    text.truncate(room);
    format!("{text}\"{end}")
}

/// Such as `tenant-000123/order-0042`.
#[inline]
pub fn key(id: u64) -> [u8; KEY_LEN] {
    let (group, order) = (id / ORDERS_PER_TENANT, id % ORDERS_PER_TENANT);
    let mut key = *b"tenant-000000/order-0000";
    write_digits(&mut key[7..13], group % TENANTS);
    write_digits(&mut key[20..], group / TENANTS * ORDERS_PER_TENANT + order);
    key
}

#[inline]
fn write_digits(digits: &mut [u8], mut number: u64) {
    for pair in digits.as_chunks_mut().0.iter_mut().rev() {
        let last = (number % 100) as u8;
        *pair = [b'0' + last / 10, b'0' + last % 10];
        number /= 100;
    }
}

#[inline]
pub fn value(number: u64) -> &'static [u8] {
    let (pool, index) = (&*POOL, number as usize % RECORDS);
    &pool.bytes[pool.starts[index]..pool.starts[index + 1]]
}

pub fn mean_value_len() -> usize {
    (POOL.bytes.len() + RECORDS / 2) / RECORDS
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_value_is_json_of_a_length_in_range() {
        for value in (0..RECORDS as u64).map(value) {
            assert!(VALUE_LENS.contains(&value.len()));
            assert!(
                serde_json::from_slice::<serde_json::Value>(value).unwrap()["note"].is_string()
            );
        }
    }

    #[test]
    fn keys_stay_distinct_past_the_last_tenant() {
        assert_eq!(&key(12_342), b"tenant-000123/order-0042");
        assert_eq!(&key(100_012_342), b"tenant-000123/order-0142");
    }
}
