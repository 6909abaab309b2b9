//! Reads back the columns of `consume` and `table`, in any order, and with some added or removed.

use std::borrow::Cow;

use super::Warn;
use super::header::HeaderRow;
use super::row::Row;
use crate::import::json::fields::{self, millis};
use crate::import::{ImportOptions, ParsedMessage, excerpt, same_name};
use crate::output::{COLUMNS, unescape_formula};

/// Any of these marks a file as an export, whose `key` and `value` would be misread on their own.
const EXPORT_ONLY_COLUMNS: [&str; 3] = ["tombstone", "key_base64", "value_base64"];

pub fn is_export(header: &HeaderRow) -> bool {
    let has = |name: &&str| header.index_of(name).is_some();
    ["key", "value"].iter().all(has) && EXPORT_ONLY_COLUMNS.iter().any(has)
}

/// Whether `consume` does not write this column, which is therefore not stored.
pub fn is_extra_column(name: &str) -> bool {
    !COLUMNS.iter().any(|column| same_name(name, column))
}

/// The index of each column in the file.
pub struct ExportColumns {
    key: usize,
    value: usize,
    key_base64: Option<usize>,
    value_base64: Option<usize>,
    tag: Option<usize>,
    headers: Option<usize>,
    timestamp: Option<usize>,
    expires: Option<usize>,
    tombstone: Option<usize>,
    empty_deletes: bool,
}

impl ExportColumns {
    pub fn new(header: &HeaderRow, options: &ImportOptions) -> Result<Self, String> {
        if options.null.is_some() {
            return Err("no text stands for a delete in an export; leave out --null".to_owned());
        }
        let tombstone = header.optional_column("tombstone")?;
        if tombstone.is_some() && options.empty_deletes {
            return Err("the \"tombstone\" column says which rows are deletes; \
                        leave out --empty-deletes"
                .to_owned());
        }
        Ok(Self {
            key: header.column("key")?,
            value: header.column("value")?,
            key_base64: header.optional_column("key_base64")?,
            value_base64: header.optional_column("value_base64")?,
            tag: header.optional_column("tag")?,
            headers: header.optional_column("headers")?,
            timestamp: header.optional_column("timestamp")?,
            expires: header.optional_column("expires")?,
            tombstone,
            empty_deletes: options.empty_deletes,
        })
    }

    pub fn message<'r>(
        &self,
        row: &Row,
        cells: &[&'r str],
        warn: Warn,
    ) -> Result<ParsedMessage<'r>, String> {
        let filled = |index: Option<usize>| {
            index.map(|at| unescape_formula(cells[at])).filter(|c| !c.is_empty())
        };
        let bytes = |plain: usize, name, encoded| {
            let Some(text) = filled(encoded) else {
                return Ok(unescape_formula(cells[plain]).as_bytes().into());
            };
            let (plain, bytes) = (cells[plain], fields::base64(name, text)?);
            if plain.is_empty() || plain.as_bytes() == bytes {
                return Ok(Cow::Owned(bytes));
            }
            Err(format!("{name:?} does not hold {}; empty one of the two cells", excerpt(plain)))
        };
        let key = bytes(self.key, "key_base64", self.key_base64)?;
        if key.is_empty() && self.key_base64.is_none() {
            return Err("the key is empty, and the \"key_base64\" column, which holds keys that \
                        are not UTF-8, is missing; keep that column in the file"
                .to_owned());
        }
        let value = bytes(self.value, "value_base64", self.value_base64)?;
        let is_tombstone = match self.tombstone {
            Some(index) => parse_tombstone(cells[index])?,
            None if value.is_empty() && !self.empty_deletes => {
                return Err("the value is empty, and the \"tombstone\" column, which tells that \
                            from a delete, is missing; keep that column in the file, or pass \
                            --empty-deletes"
                    .to_owned());
            }
            None => value.is_empty(),
        };
        let message = ParsedMessage {
            key: Some(key).filter(|key| !key.is_empty() || row.is_quoted(self.key)),
            value: (!is_tombstone).then_some(value),
            tag: filled(self.tag).map(Cow::Borrowed),
            headers: filled(self.headers).map(fields::headers).transpose()?.unwrap_or_default(),
            timestamp: filled(self.timestamp).map(|it| millis("timestamp", it)).transpose()?,
            expires: filled(self.expires).map(fields::expiry).transpose()?,
        };
        if message.value.as_deref() == Some(&[]) && self.value_base64.is_none() {
            warn(
                "has an empty value, and is stored so; a value that is not UTF-8 is exported in \
                 a \"value_base64\" column, which this file lacks",
            );
        }
        Ok(message)
    }
}

pub fn parse_tombstone(cell: &str) -> Result<bool, String> {
    match cell.trim() {
        cell if cell.eq_ignore_ascii_case("true") => Ok(true),
        cell if cell.eq_ignore_ascii_case("false") || cell.is_empty() => Ok(false),
        cell => Err(format!("\"tombstone\" must be true, false or empty, not {}", excerpt(cell))),
    }
}
