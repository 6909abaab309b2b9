//! A topic's `message.timestamp.*` settings.

use lastword::Topic;

use crate::server::service::{Error, Result};

const NO_TIMESTAMP: i64 = -1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TimestampPolicy {
    /// The server's time replaces the producer's.
    LogAppendTime,
    /// The producer's time is kept, if it is at most this many milliseconds from the server's.
    CreateTime { before: Option<u64>, after: Option<u64> },
}

impl TimestampPolicy {
    pub fn of(topic: &Topic) -> Self {
        let properties = topic.properties();
        if properties.get("message.timestamp.type").is_some_and(|it| it == "LogAppendTime") {
            return Self::LogAppendTime;
        }
        let limit = |name: &str| {
            let millis: i64 = properties.get(name)?.parse().ok()?;
            u64::try_from(millis).ok().filter(|_| millis != i64::MAX)
        };
        let either_way = limit("message.timestamp.difference.max.ms");
        Self::CreateTime {
            before: limit("message.timestamp.before.max.ms").or(either_way),
            after: limit("message.timestamp.after.max.ms").or(either_way),
        }
    }

    /// Refuses a producer's `timestamp` that is too far from `now`.
    pub fn check(self, timestamp: i64, now: i64) -> Result {
        let Self::CreateTime { before, after } = self else { return Ok(()) };
        let (limit, side) = if timestamp < now { (before, "before") } else { (after, "after") };
        let is_exceeded = |it: &u64| timestamp != NO_TIMESTAMP && timestamp.abs_diff(now) > *it;
        let Some(limit) = limit.filter(is_exceeded) else { return Ok(()) };
        Err(Error::InvalidTimestamp(format!(
            "timestamp {timestamp} is more than {limit} ms {side} the server's time, {now} \
             (message.timestamp.{side}.max.ms)"
        )))
    }
}
