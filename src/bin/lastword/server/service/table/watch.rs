//! A watch on a single node or in a cluster.

use lastword::{AsyncWatch, TableEvent, WatchToken};

use super::super::Result;
use crate::server::blocking::Offloaded;
use crate::server::cluster::reads;

pub enum Watch {
    Local(Offloaded<AsyncWatch>),
    Replicated(reads::Watch),
}

impl Watch {
    /// It loses no event if it is dropped.
    pub async fn next(&mut self) -> Result<TableEvent> {
        Ok(match self {
            Self::Local(watch) => watch.get().next().await?,
            Self::Replicated(watch) => watch.next().await?,
        })
    }

    /// The next event if it is already read.
    pub fn try_next(&mut self) -> Option<Result<TableEvent>> {
        match self {
            Self::Local(watch) => Some(watch.get().try_next()?.map_err(Into::into)),
            Self::Replicated(watch) => watch.try_next().map(Ok),
        }
    }

    /// Where to resume after the last event. There may be none while further events are at hand.
    pub fn token(&mut self) -> Option<WatchToken> {
        match self {
            Self::Local(watch) => Some(watch.get().token()),
            Self::Replicated(watch) => watch.token().cloned(),
        }
    }
}
