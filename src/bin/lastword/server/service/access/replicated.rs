//! The policy of a cluster, in the host tables of its metadata.

use std::collections::BTreeMap;
use std::sync::Arc;

use lastword::Bytes;
use parking_lot::Mutex;
use tokio::sync::watch::Sender;

use super::control::Plan;
use super::policy::{Edit, Policy};
use super::rows::{ACCESS, LOGIN, SECRET, decode, encode};
use crate::server::cluster::Node;
use crate::server::cluster::metadata::{Row, Topology, TopologyCommand, Versioned};
use crate::server::service::Result;
use crate::server::service::catalog::until_unchanged;

type Rows = BTreeMap<Bytes, Bytes>;
type Tables = Arc<Versioned<BTreeMap<String, Rows>>>;

pub struct ReplicatedTables {
    pub node: Arc<Node>,
    follower: Arc<Follower>,
}

/// Keeps the policy in force equal to the tables.
struct Follower {
    policy: Sender<Policy>,
    in_force: Mutex<Tables>,
}

impl ReplicatedTables {
    /// A node puts a change in force before it confirms that it has the change.
    pub fn follow(node: Arc<Node>, policy: &Sender<Policy>) -> Result<Self> {
        policy.send_replace(Policy::without_users());
        let follower = Arc::new(Follower { policy: policy.clone(), in_force: Mutex::default() });
        let observer = Arc::clone(&follower);
        node.replicas.observe(move |topology| {
            if let Err(error) = observer.advance(topology) {
                tracing::error!("no client is admitted until this node is upgraded: {error}");
            }
        });
        follower.advance(&node.replicas.topology())?;
        Ok(Self { node, follower })
    }

    pub fn change(&self, policy: &Sender<Policy>, plan: Plan<'_>) -> Result {
        until_unchanged(&self.node, |topology| {
            self.follower.advance(topology)?;
            let policy = policy.borrow();
            let edits = plan(&policy)?;
            let row = |edit| {
                let (key, value) = encode(edit);
                (key.into(), value.map(Bytes::from))
            };
            let mut value = vec![(ACCESS.into(), edits.iter().map(row).collect())];
            value.extend(secret_after(&policy, &edits).map(|row| (LOGIN.into(), vec![row])));
            let writes = Versioned { version: topology.tables.version, value };
            Ok((!edits.is_empty()).then_some(TopologyCommand::WriteTables(writes)))
        })
    }
}

/// The secret is stored as long as there are users. One change edits at most one user.
fn secret_after(policy: &Policy, edits: &[Edit]) -> Option<Row> {
    let has_users = edits.iter().find_map(|edit| match edit {
        Edit::User(name, user) => Some(user.is_some() || policy.users.keys().any(|it| it != name)),
        _ => None,
    })?;
    Some((SECRET.into(), has_users.then(|| policy.secret.clone().into())))
}

impl Follower {
    /// After an error nobody is let in but the operator.
    fn advance(&self, topology: &Topology) -> Result {
        let (mut in_force, next, none) = (self.in_force.lock(), &topology.tables, Rows::new());
        if next.version <= in_force.version {
            return Ok(());
        }
        let [old, new] = [&*in_force, next].map(|it| it.value.get(ACCESS).unwrap_or(&none));
        let removed = old.keys().filter(|key| !new.contains_key(*key)).map(|key| decode(key, None));
        let written = new.iter().filter(|(key, value)| old.get(*key) != Some(value));
        let edits = removed.chain(written.map(|(key, value)| decode(key, Some(value))));
        let edits = edits.collect::<Result<Vec<_>>>().inspect_err(|_| {
            self.policy
                .send_modify(|it| *it = Policy { secret: it.secret.clone(), ..Policy::default() });
            *in_force = Tables::default();
        })?;
        let secret = next.value.get(LOGIN).and_then(|rows| rows.get(SECRET.as_bytes()));
        self.policy.send_modify(|policy| {
            secret.inspect(|secret| policy.set_secret(secret));
            edits.into_iter().for_each(|edit| policy.apply(edit));
        });
        *in_force = Arc::clone(next);
        Ok(())
    }
}
