//! Objects that are stored whole under one of their fields, among them Debezium's change events.

use serde_json::value::RawValue;

use super::fields::{self, Fields, Result, parse};
use super::{Entry, excerpt, same_name};

pub struct Keyed<'a> {
    /// A field's name, or the names of nested fields with dots between them.
    path: &'a str,
    /// The delete events whose tombstone has not come yet. Debezium follows each with one.
    open_deletes: u64,
}

enum Found<'t> {
    Key(&'t RawValue),
    /// The key of the row that a change event deletes.
    DeletedKey(&'t RawValue),
    /// A tombstone that was printed without its key.
    Null,
}

impl<'a> Keyed<'a> {
    pub fn new(path: &'a str) -> Self {
        Self { path, open_deletes: 0 }
    }

    /// The object's message, or `None` if it only repeats a delete.
    pub fn entry<'t>(&mut self, text: &'t str) -> Result<Option<Entry<'t>>> {
        let text = text.trim_ascii_end();
        let Some(object) = parse::<Option<Fields<'_>>>(text)? else { return self.null() };
        let (key, is_tombstone) = match self.find(&object, self.path)? {
            Found::Null => return self.null(),
            Found::Key(key) => (key, is_exported_tombstone(&object)),
            Found::DeletedKey(key) => {
                self.open_deletes += 1;
                (key, true)
            }
        };
        let key = fields::bytes(self.path, key)?
            .ok_or_else(|| format!("the key field {:?} is null", self.path))?;
        let value = (!is_tombstone).then(|| text.trim_ascii_start().as_bytes().into());
        Ok(Some(Entry { key: Some(key), value, ..Entry::default() }))
    }

    fn null<'t>(&mut self) -> Result<Option<Entry<'t>>> {
        self.open_deletes = self.open_deletes.checked_sub(1).ok_or(
            "this is a tombstone without its key, and no delete event came before it; dump the \
             topic with print.key=true, and pass --format kafka in place of --key-field",
        )?;
        Ok(None)
    }

    /// A name with a dot in it is tried whole first.
    fn find<'t>(&self, object: &Fields<'t>, path: &str) -> Result<Found<'t>> {
        if let Some(key) = object.find(path)? {
            return Ok(Found::Key(key));
        }
        if let Some((name, rest)) = path.split_once('.') {
            let inner = object.find(name)?;
            if same_name(name, "after") && inner.is_none_or(fields::is_null) && object.has("op") {
                return self.find_in_removal(object, rest);
            }
            if let Some(inner) = inner {
                return self.find_in(inner, name, rest);
            }
        }
        match object.get("payload").filter(|_| object.has("schema")) {
            // Kafka Connect's JSON converter wraps each value so, unless its schemas are off.
            Some(payload) if fields::is_null(payload) => Ok(Found::Null),
            Some(payload) => self.find_in(payload, "payload", path),
            None => {
                let names = object.names().take(20).map(|name| excerpt(name.as_bytes()));
                Err(format!(
                    "no field {path:?} for --key-field; the fields are: {}. Name a nested one \
                     with dots, as in after.id",
                    names.collect::<Vec<_>>().join(", ")
                ))
            }
        }
    }

    fn find_in<'t>(&self, value: &'t RawValue, name: &str, path: &str) -> Result<Found<'t>> {
        match parse(value.get()) {
            Ok(object) => self.find(&object, path),
            Err(_) if name == "payload" && fields::is_null(value) => Ok(Found::Null),
            Err(_) => Err(format!(
                "{name:?} must be an object for --key-field {}, not {}",
                self.path,
                excerpt(value.get().as_bytes())
            )),
        }
    }

    /// The key of a change event that has no row after it.
    fn find_in_removal<'t>(&self, event: &Fields<'t>, path: &str) -> Result<Found<'t>> {
        match (event.get("op").map_or("", RawValue::get), event.get("before")) {
            ("\"d\"", Some(before)) if !fields::is_null(before) => {
                Ok(match self.find_in(before, "before", path)? {
                    Found::Key(key) => Found::DeletedKey(key),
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

/// Whether it is a tombstone as `consume` prints one.
fn is_exported_tombstone(object: &Fields<'_>) -> bool {
    object.has("queue") && object.has("offset") && object.get("value").is_some_and(fields::is_null)
}
