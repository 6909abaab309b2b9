//! Messages as the model holds them.

use std::fmt;
use std::time::Duration;

use lastword::{Condition, Header, MessageRef, NewMessage};

use super::time::Time;

pub type Key = Vec<u8>;

/// What starts the serial number that makes each value unique, so that files can be searched.
const MARK: &[u8; 4] = b"\xf5\x01\xc3~";
const MARKED_LEN: usize = MARK.len() + 8;
/// The header in which a message notes its time to live.
const TTL: &[u8] = b"ttl";

/// All that a message carries.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Content {
    pub key: Option<Key>,
    pub value: Option<Vec<u8>>,
    pub timestamp: i64,
    pub tag: Option<String>,
    pub headers: Vec<(Vec<u8>, Option<Vec<u8>>)>,
    pub expires: Option<i64>,
    pub is_expiry: bool,
}

impl Content {
    pub fn of(message: MessageRef<'_>) -> Self {
        let header = |header: Header<'_>| (header.name.to_vec(), header.value.map(<[u8]>::to_vec));
        Self {
            is_expiry: message.is_expiry(),
            key: message.key().map(<[u8]>::to_vec),
            value: message.value().map(<[u8]>::to_vec),
            timestamp: message.timestamp(),
            tag: message.tag().map(str::to_owned),
            headers: message.headers().map(header).collect(),
            expires: message.expires(),
        }
    }

    pub fn is_tombstone(&self) -> bool {
        self.value.is_none()
    }

    /// Gives it a time to live, of which the engine stores only the end by its own clock.
    pub fn with_ttl(self, ttl: u64, time: &Time) -> Self {
        let noted = [ttl, time.now() + ttl].map(u64::to_le_bytes).concat();
        let expires = Some(time.clock.wall() + ttl as i64);
        Self { expires, headers: vec![(TTL.into(), Some(noted))], ..self }
    }

    /// Its time to live, and the true time at which that ends.
    fn ttl(&self) -> Option<[u64; 2]> {
        let (_, noted) = self.headers.first().filter(|(name, _)| name == TTL)?;
        let (numbers, _) = noted.as_ref()?.as_chunks();
        Some([numbers[0], numbers[1]].map(u64::from_le_bytes))
    }

    /// The true time at which it expires.
    pub fn deadline(&self) -> Option<i64> {
        self.ttl().map(|[_, end]| end as i64).or(self.expires)
    }

    pub fn has_expired(&self, now: u64) -> bool {
        self.deadline().is_some_and(|deadline| deadline <= now as i64)
    }

    pub fn is_live(&self, now: u64) -> bool {
        !self.is_tombstone() && !self.has_expired(now)
    }

    /// The serial number in its value.
    pub fn serial(&self) -> Option<u64> {
        serials_in(self.value.as_ref()?.get(..MARKED_LEN)?).next()
    }
}

impl fmt::Debug for Content {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let key = self.key.as_ref().map(|key| key.escape_ascii().to_string());
        write!(f, "{}=", key.as_deref().unwrap_or("(no key)"))?;
        match &self.value {
            Some(value) => write!(f, "{}B", value.len())?,
            None => write!(f, "tombstone")?,
        }
        write!(f, "@{}", self.timestamp)?;
        self.deadline().map_or(Ok(()), |deadline| write!(f, " until {deadline}"))
    }
}

/// A value that starts with `serial`. Odd ones compress well, and even ones hardly.
pub fn marked_value(serial: u64, padding: usize) -> Vec<u8> {
    let mut value = [&MARK[..], &serial.to_le_bytes()].concat();
    value.resize(MARKED_LEN + padding, b'.');
    if serial.is_multiple_of(2) {
        fastrand::Rng::with_seed(serial).fill(&mut value[MARKED_LEN..]);
    }
    value
}

/// The serial number of every value in `bytes`.
pub fn serials_in(bytes: &[u8]) -> impl Iterator<Item = u64> {
    let marked = bytes.windows(MARKED_LEN).filter(|at| at[0] == MARK[0] && at.starts_with(MARK));
    marked.map(|at| u64::from_le_bytes(at[MARK.len()..].try_into().unwrap()))
}

/// A message to append.
#[derive(Clone, Debug)]
pub struct Draft {
    pub content: Content,
    pub condition: Option<Condition>,
}

/// Lends `drafts` to `append` in the engine's form.
pub fn with_messages<T>(drafts: &[Draft], append: impl FnOnce(&[NewMessage<'_>]) -> T) -> T {
    fn headers(draft: &Draft) -> Vec<Header<'_>> {
        let headers = draft.content.headers.iter();
        headers.map(|(name, value)| Header { name, value: value.as_deref() }).collect()
    }
    let headers: Vec<_> = drafts.iter().map(headers).collect();
    let messages = drafts.iter().zip(&headers).map(|(Draft { content, condition }, headers)| {
        let message = NewMessage::from_parts(content.key.as_deref(), content.value.as_deref());
        let message = message.timestamp(content.timestamp).headers(headers);
        let message = content.tag.as_deref().map_or(message, |tag| message.tag(tag));
        let message = match (content.ttl(), content.expires) {
            (Some([ttl, _]), _) => message.ttl(Duration::from_millis(ttl)),
            (None, date) => date.map_or(message, |date| message.expires(date)),
        };
        condition.map_or(message, |condition| message.when(condition))
    });
    append(&messages.collect::<Vec<_>>())
}
