//! `--key-field`: stores a whole object, or a Debezium change event, keyed by one of its fields.

use serde_json::value::RawValue;

use super::fields::{self, Fields, Result, parse};
use crate::import::{ParsedMessage, excerpt, list_names, same_name};

pub struct KeyField<'a> {
    /// A field's name, or the names of nested fields with dots between them.
    path: &'a str,
    /// How many delete events still await their tombstone. Debezium follows each with one.
    pending_tombstones: u64,
}

enum FoundKey<'t> {
    Key(&'t RawValue),
    /// The key of the row that a change event deletes.
    DeletedKey(&'t RawValue),
    /// A tombstone that was printed without its key.
    Null,
}

impl<'a> KeyField<'a> {
    pub fn new(path: &'a str) -> Self {
        Self { path, pending_tombstones: 0 }
    }

    /// The object's message, or `None` if it only repeats a delete.
    pub fn message<'t>(&mut self, text: &'t str) -> Result<Option<ParsedMessage<'t>>> {
        let text = text.trim_ascii_end();
        let Some(object) = parse::<Option<Fields<'_>>>(text)? else {
            return self.keyless_tombstone();
        };
        let (key, is_tombstone) = match self.find(&object, self.path)? {
            FoundKey::Null => return self.keyless_tombstone(),
            FoundKey::Key(key) => (key, is_exported_tombstone(&object)),
            FoundKey::DeletedKey(key) => {
                self.pending_tombstones += 1;
                (key, true)
            }
        };
        let key = fields::bytes(self.path, key)?
            .ok_or_else(|| format!("the key field {:?} is null", self.path))?;
        let value = (!is_tombstone).then(|| text.trim_ascii_start().as_bytes().into());
        Ok(Some(ParsedMessage { key: Some(key), value, ..ParsedMessage::default() }))
    }

    fn keyless_tombstone<'t>(&mut self) -> Result<Option<ParsedMessage<'t>>> {
        self.pending_tombstones = self.pending_tombstones.checked_sub(1).ok_or(
            "this is a tombstone without its key, and no delete event came before it; dump the \
             topic with print.key=true, and pass --format kafka in place of --key-field",
        )?;
        Ok(None)
    }

    /// Finds the key at `path`. A field whose own name has dots wins over nested fields.
    fn find<'t>(&self, object: &Fields<'t>, path: &str) -> Result<FoundKey<'t>> {
        if let Some(key) = object.find(path)? {
            return Ok(FoundKey::Key(key));
        }
        if let Some((name, rest)) = path.split_once('.') {
            let inner = object.find(name)?;
            let is_event = || same_name(name, "after") && object.get("op").is_some();
            if inner.is_none_or(fields::is_null) && is_event() {
                return self.find_in_delete_event(object, rest);
            }
            if let Some(inner) = inner {
                return self.find_in(inner, name, rest);
            }
        }
        match object.get("payload").filter(|_| object.get("schema").is_some()) {
            // Kafka Connect's JSON converter wraps each value in `schema` and `payload` by default.
            Some(payload) if fields::is_null(payload) => Ok(FoundKey::Null),
            Some(payload) => self.find_in(payload, "payload", path),
            None => Err(format!(
                "no field {path:?} for --key-field; the fields are: {}. Name a nested one with \
                 dots, as in after.id",
                list_names(object.names())
            )),
        }
    }

    fn find_in<'t>(&self, value: &'t RawValue, name: &str, path: &str) -> Result<FoundKey<'t>> {
        match parse(value.get()) {
            Ok(object) => self.find(&object, path),
            Err(_) if name == "payload" && fields::is_null(value) => Ok(FoundKey::Null),
            Err(_) => Err(format!(
                "{name:?} must be an object for --key-field {}, not {}",
                self.path,
                excerpt(value.get())
            )),
        }
    }

    /// The key of a change event that has no `after` row.
    fn find_in_delete_event<'t>(&self, event: &Fields<'t>, path: &str) -> Result<FoundKey<'t>> {
        match (event.get("op").map_or("", RawValue::get), event.get("before")) {
            ("\"d\"", Some(before)) if !fields::is_null(before) => {
                Ok(match self.find_in(before, "before", path)? {
                    FoundKey::Key(key) => FoundKey::DeletedKey(key),
                    other => other,
                })
            }
            ("\"t\"", _) => Err("this event truncates the table, which no message can do; empty \
                                 the topic with \"topic trim\", and load the events after it"
                .to_owned()),
            (op, _) => Err(format!(
                "this event, with \"op\":{op}, has no row for --key-field {}; dump the topic with \
                 print.key=true, and pass --format kafka instead",
                self.path
            )),
        }
    }
}

/// Whether the object is a tombstone as `consume` prints one.
fn is_exported_tombstone(object: &Fields<'_>) -> bool {
    let [queue, offset, value] = ["queue", "offset", "value"].map(|name| object.get(name));
    queue.is_some() && offset.is_some() && value.is_some_and(fields::is_null)
}
