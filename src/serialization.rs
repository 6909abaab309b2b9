//! `Serialize` and `Deserialize` for the types that travel in their stored form, which is checked
//! as it is decoded. Plain types derive the two where they are declared.

use bytes::Bytes;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::config::{StoreConfig, TopicConfig};
use crate::format::config;
use crate::format::record::Record;
use crate::log::Checkpoint;
use crate::message::Message;
use crate::table::WatchToken;

/// Implements the two traits from a pair of functions to and from bytes.
macro_rules! as_bytes {
    ($type:ty, $encode:expr, $decode:expr) => {
        impl Serialize for $type {
            fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
                out.serialize_bytes(&$encode(self))
            }
        }

        impl<'de> Deserialize<'de> for $type {
            fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
                $decode(&Bytes::deserialize(input)?).map_err(D::Error::custom)
            }
        }
    };
}

as_bytes!(Checkpoint, Checkpoint::to_bytes, Checkpoint::from_bytes);
as_bytes!(WatchToken, WatchToken::to_bytes, WatchToken::from_bytes);
as_bytes!(StoreConfig, config::encode_store, config::decode_store);
as_bytes!(TopicConfig, config::encode_topic, config::decode_topic);

impl Serialize for Message {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        (self.queue, self.offset, &self.bytes).serialize(out)
    }
}

impl<'de> Deserialize<'de> for Message {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let (queue, offset, bytes) = <(u32, u64, Bytes)>::deserialize(input)?;
        let layout = Record::parse_verified(&bytes).map_err(D::Error::custom)?.layout;
        if layout.len as usize != bytes.len() {
            return Err(D::Error::custom("a message is followed by other bytes"));
        }
        Ok(Self { queue, offset, layout, bytes })
    }
}
