//! The operations on a cluster, which only a running node has.

use hyper::Method;

use super::Backend::{self, Local, Remote};
use crate::model::{ClusterStatus, NewNode};
use crate::process::failure::Result;

impl Backend {
    pub fn cluster_status(&self) -> Result<ClusterStatus> {
        match self {
            Local(service) => Ok(service.cluster.status()?),
            Remote(client) => Ok(client.request(Method::GET, "/v1/cluster").fetch()?),
        }
    }

    pub fn add_node(&self, id: u32, node: &NewNode) -> Result {
        match self {
            Local(service) => Ok(service.cluster.add(id, &node.address)?),
            Remote(client) => Ok(client.request(Method::PUT, node_path(id)).json(node).run()?),
        }
    }

    pub fn remove_node(&self, id: u32) -> Result {
        match self {
            Local(service) => Ok(service.cluster.remove(id)?),
            Remote(client) => Ok(client.request(Method::DELETE, node_path(id)).run()?),
        }
    }
}

fn node_path(id: u32) -> String {
    format!("/v1/cluster/nodes/{id}")
}
