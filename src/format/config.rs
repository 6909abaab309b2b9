//! Settings apart from any store, as a host sends them or keeps them in a log of its own.
//!
//! ```text
//! store: settings | chosen settings
//! topic: [id 16] | queues v | settings | chosen settings
//! ```
//!
//! Ranges are checked when the settings are put to use, so whatever was encoded can be decoded.

use super::settings::{self, STORE_BASE, TOPIC_BASE};
use super::wire::Put;
use super::{DecodeResult, envelope};
use crate::config::{StoreConfig, TopicConfig};

const STORE: [u8; 4] = *b"LWsc";
const TOPIC: [u8; 4] = *b"LWtc";

pub(crate) fn encode_store(config: &StoreConfig) -> Vec<u8> {
    envelope::encode(STORE, |out| {
        settings::put_base(out, config, STORE_BASE);
        settings::put_chosen(out, config);
    })
}

pub(crate) fn decode_store(bytes: &[u8]) -> DecodeResult<StoreConfig> {
    let (mut reader, mut config) = (envelope::decode(STORE, bytes)?, StoreConfig::default());
    settings::read_base(&mut reader, &mut config)?;
    settings::read_chosen(&mut reader, &mut config).map(|()| config)
}

pub(crate) fn encode_topic(config: &TopicConfig) -> Vec<u8> {
    envelope::encode(TOPIC, |out| {
        out.put(&(config.id, config.queues));
        settings::put_base(out, config, TOPIC_BASE);
        settings::put_chosen(out, config);
    })
}

pub(crate) fn decode_topic(bytes: &[u8]) -> DecodeResult<TopicConfig> {
    let mut reader = envelope::decode(TOPIC, bytes)?;
    let (id, queues) = reader.get()?;
    let mut config = TopicConfig::default().id(id).queues(queues);
    settings::read_base(&mut reader, &mut config)?;
    settings::read_chosen(&mut reader, &mut config).map(|()| config)
}
