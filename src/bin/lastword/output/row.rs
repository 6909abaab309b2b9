//! A message to print, from a store or from a server, and its form in JSON.

use lastword::{Header, Headers, MessageRef};

use super::json::{JsonBytes, LineWriter};

pub struct Row<'a, H> {
    pub queue: u32,
    pub offset: u64,
    pub timestamp: i64,
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
    pub tag: Option<&'a str>,
    pub headers: H,
    pub expires: Option<i64>,
}

impl<'a> Row<'a, Headers<'a>> {
    #[inline]
    pub fn of(message: MessageRef<'a>) -> Self {
        Self {
            queue: message.queue(),
            offset: message.offset(),
            timestamp: message.timestamp(),
            key: message.key(),
            value: message.value(),
            tag: message.tag(),
            headers: message.headers(),
            expires: message.expires(),
        }
    }
}

impl<'a, H: Iterator<Item = Header<'a>>> Row<'a, H> {
    /// Appends it as one line.
    pub fn write_json(self, out: &mut Vec<u8>) {
        let mut line = LineWriter::new(out);
        line.field("queue", &self.queue).field("offset", &self.offset);
        line.field("timestamp", &self.timestamp);
        write_key(&mut line, self.key);
        write_value(&mut line, self.value);
        line.optional("tag", self.tag).optional("headers", header_pairs(self.headers));
        line.optional("expires", self.expires).end();
    }

    /// The most that [`Self::write_json`] can append: JSON spells a byte with up to six.
    pub fn max_json_bytes(self) -> usize {
        const FIELDS: usize = 256;
        const AROUND_HEADER: usize = 40;
        let spelled = |bytes: Option<&[u8]>| 6 * bytes.map_or(0, <[u8]>::len);
        let headers =
            self.headers.map(|it| AROUND_HEADER + spelled(Some(it.name)) + spelled(it.value));
        let parts = [self.key, self.value, self.tag.map(str::as_bytes)].map(spelled);
        FIELDS + headers.chain(parts).sum::<usize>()
    }
}

#[inline]
pub fn write_key(line: &mut LineWriter<'_>, key: Option<&[u8]>) {
    write_bytes(line, ["key", "key_base64"], key);
}

#[inline]
pub fn write_value(line: &mut LineWriter<'_>, value: Option<&[u8]>) {
    write_bytes(line, ["value", "value_base64"], value);
}

#[inline]
fn write_bytes(
    line: &mut LineWriter<'_>,
    [name, base64_name]: [&'static str; 2],
    bytes: Option<&[u8]>,
) {
    match bytes.map(JsonBytes::new) {
        Some(JsonBytes::Binary { base64 }) => line.field(base64_name, &base64),
        text => line.field(name, &text),
    };
}

/// Headers as `[name, value]` pairs, if there are any.
#[inline]
pub fn header_pairs<'a>(
    headers: impl Iterator<Item = Header<'a>>,
) -> Option<Vec<(JsonBytes<'a>, Option<JsonBytes<'a>>)>> {
    let mut pairs =
        headers.map(|it| (JsonBytes::new(it.name), it.value.map(JsonBytes::new))).peekable();
    pairs.peek().is_some().then(|| pairs.collect())
}
