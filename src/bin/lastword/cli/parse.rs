//! Offsets and settings as they are typed on the command line.

use crate::model::check_peer_address;
use crate::server::cluster::NodeId;
use crate::server::service::check_node_id;

use crate::model::Place;

/// Where a reader starts. A time has a flag of its own.
pub fn start(text: &str) -> Result<Place, &'static str> {
    let place = text.parse().ok().filter(|place| !matches!(place, Place::Time(_)));
    place.ok_or("expected earliest, latest or an offset")
}

pub type NameValue = (String, String);

pub fn setting(text: &str) -> Result<NameValue, String> {
    let (name, value) = header(text)?;
    Ok((name.trim().to_owned(), value.trim().to_owned()))
}

/// Unlike a setting, a header is data, so its spaces are kept.
pub fn header(text: &str) -> Result<NameValue, String> {
    let (name, value) = text.split_once('=').ok_or("expected NAME=VALUE")?;
    Ok((name.to_owned(), value.to_owned()))
}

pub fn node_id(text: &str) -> Result<NodeId, String> {
    check_node_id(text.parse().unwrap_or(u32::MAX))
}

/// `ID=HOST:PORT`.
pub fn peer(text: &str) -> Result<(NodeId, String), String> {
    let (id, address) = text.split_once('=').ok_or("expected ID=HOST:PORT")?;
    check_peer_address(address)?;
    Ok((node_id(id)?, address.into()))
}
