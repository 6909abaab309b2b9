//! Checks what an operation is said to need against a server, by trying it with and without.

use super::*;

/// What a user must have.
#[derive(Clone, Copy)]
pub enum Rule {
    /// Nothing, not even a login.
    Public,
    AnyUser,
    /// Each is an operation, a type of resource and for all but the cluster a name.
    Needs(&'static [&'static str]),
    Admin,
}

/// What came of one attempt. A listing counts as denied if it leaves out what was looked for.
#[derive(Debug, PartialEq)]
pub enum Outcome {
    Allowed,
    /// With the whole answer.
    Denied(String),
}

const OPERATIONS: [&str; 10] = [
    "read",
    "write",
    "create",
    "delete",
    "alter",
    "describe",
    "cluster-action",
    "describe-configs",
    "alter-configs",
    "idempotent-write",
];

fn includes(operation: &str, other: &str) -> bool {
    operation == other
        || other == "describe" && ["read", "write", "delete", "alter"].contains(&operation)
        || (operation, other) == ("alter-configs", "describe-configs")
}

fn entry(need: &str) -> Value {
    let mut words = need.split(' ');
    let (operation, resource, name) = (words.next(), words.next(), words.next());
    json!({"user": "ann", "operation": operation, "resource": resource, "name": name.unwrap_or("kafka-cluster")})
}

/// The other needs, every other operation on the same resource, and this one on another resource.
fn all_but(need: &str, needs: &[&str]) -> Vec<Value> {
    let (operation, resource) = need.split_once(' ').unwrap();
    let others = OPERATIONS.iter().filter(|other| !includes(other, operation));
    let others = others.map(|other| format!("{other} {resource}"));
    let elsewhere = (resource != "cluster").then(|| format!("{need}2"));
    let rest = needs.iter().filter(|it| **it != need).map(|it| entry(it));
    rest.chain(others.chain(elsewhere).map(|it| entry(&it))).collect()
}

pub struct Checker<'a> {
    pub server: &'a Server,
    /// Creates what the attempts work on, in a store with no topics and no groups.
    pub prepare: fn(&Server),
}

impl Checker<'_> {
    /// `attempt` runs the operation as a user. It may succeed only once.
    pub fn check(&self, name: &str, rule: Rule, attempt: &dyn Fn(&str) -> Outcome) {
        let denied = |entries: Vec<Value>| {
            self.set_entries(entries.clone());
            let (before, outcome) = (self.state(), attempt("ann"));
            assert_ne!(outcome, Outcome::Allowed, "{name} is allowed with {entries:#?}");
            assert_eq!(self.state(), before, "{name} was denied, and has changed the store");
            outcome
        };
        self.clear();
        let of_nothing =
            (!matches!(rule, Rule::Public | Rule::AnyUser)).then(|| denied(Vec::new()));
        (self.prepare)(self.server);
        if let Some(of_nothing) = of_nothing {
            assert_eq!(denied(Vec::new()), of_nothing, "{name} tells what exists");
        }
        let (user, entries) = match rule {
            Rule::Public | Rule::AnyUser => ("ann", Vec::new()),
            Rule::Needs(needs) => {
                needs.iter().for_each(|need| _ = denied(all_but(need, needs)));
                ("ann", needs.iter().map(|need| entry(need)).collect())
            }
            Rule::Admin => {
                let everything = ["topic *", "group *", "transactional-id *", "cluster"];
                denied(everything.map(|it| entry(&format!("all {it}"))).into());
                ("root", Vec::new())
            }
        };
        self.set_entries(entries);
        assert_eq!(attempt(user), Outcome::Allowed, "{name}");
    }

    fn get(&self, target: &str) -> Value {
        self.server.send("root", &format!("GET {target}"), "").json()
    }

    fn set_entries(&self, entries: Vec<Value>) {
        let mut old = self.get("/v1/acls");
        old["acls"].as_array_mut().unwrap().retain(|it| it["user"] == "ann");
        self.server.send("root", "POST /v1/acls/remove", old).is(204);
        self.server.send("root", "POST /v1/acls", json!({"acls": entries})).is(204);
    }

    fn names(&self, kind: &str) -> Vec<String> {
        let list = self.get(&format!("/v1/{kind}s"))[format!("{kind}s")].take();
        list.as_array().unwrap().iter().map(|it| it[kind].as_str().unwrap().to_owned()).collect()
    }

    fn clear(&self) {
        for kind in ["topic", "group", "user"] {
            for name in self.names(kind).iter().filter(|it| !["root", "ann"].contains(&it.as_str()))
            {
                // A member whose connection has closed takes a moment to leave.
                wait_until(|| {
                    self.server.send("root", &format!("DELETE /v1/{kind}s/{name}"), "").status
                        != 409
                });
            }
        }
    }

    /// All that an attempt could change.
    fn state(&self) -> Vec<Value> {
        let topics = self.names("topic").into_iter().flat_map(|name| {
            let mut queues = self.get(&format!("{name}/stats"))["queues"].take();
            let offsets = |it: &mut Value| {
                *it = json!([it["start"], it["end"], it["last_stable"], it["messages"]])
            };
            queues.as_array_mut().unwrap().iter_mut().for_each(offsets);
            [self.get(&name), queues]
        });
        let groups =
            self.names("group").into_iter().map(|name| self.get(&format!("/v1/groups/{name}")));
        let rest = ["/v1/config", "/v1/users", "/v1/acls"].map(|target| self.get(target));
        topics.chain(groups).chain(rest).collect()
    }
}

/// Runs `attempt` for each item with a name whose password it must get wrong. The failures of one
/// name slow each other, so there are many names, and a few threads.
pub fn with_wrong_passwords<T: Sync>(
    server: &Server,
    items: &[T],
    attempt: impl Fn(&T, &str) + Sync,
) {
    let users = Vec::from_iter((0..items.len()).map(|n| format!("admin{n}")));
    for user in &users {
        server
            .send(
                "root",
                &format!("PUT /v1/users/{user}"),
                json!({"password": password(user), "admin": true}),
            )
            .is(201);
    }
    let all = Vec::from_iter(items.iter().zip(&users));
    std::thread::scope(|scope| {
        for part in all.chunks(all.len().div_ceil(3)) {
            scope.spawn(|| part.iter().for_each(|(item, user)| attempt(item, user)));
        }
    });
}
