//! A client of a watch.

use std::io;

use super::client::{Client, Stream};
use super::{Table, Value};

/// Reads events as a browser's `EventSource` does, and applies them to a table.
pub struct Watcher {
    pub stream: Stream,
    pub last_id: String,
    pub table: Table,
}

impl Watcher {
    #[track_caller]
    pub fn open(server: &Client, query: &str) -> Self {
        let stream = server.stream("GET", &format!("t/watch?{query}"), &[], "");
        Self { stream, last_id: String::new(), table: Table::new() }
    }

    #[track_caller]
    pub fn resume(&mut self, server: &Client, query: &str) {
        let headers = [("Last-Event-ID", &*self.last_id)];
        self.stream = server.stream("GET", &format!("t/watch?{query}"), &headers, "");
    }

    /// An event that is cut short counts for nothing, and neither does its id.
    pub fn try_next(&mut self) -> io::Result<Option<(String, Value)>> {
        let (mut name, mut data, mut id) = (String::new(), None, None);
        while let Some(line) = self.stream.line()? {
            match line.split_once(": ") {
                Some(("event", text)) => name = text.into(),
                Some(("data", text)) => data = Some(serde_json::from_str::<Value>(text)?),
                Some(("id", text)) => id = Some(text.to_owned()),
                _ => {
                    assert_eq!(line, "");
                    id.take().into_iter().for_each(|id| self.last_id = id);
                    let Some(data) = data.take() else { continue };
                    let text = |field: &str| data[field].as_str().unwrap().to_owned();
                    match &*name {
                        "put" => self.table.insert(text("key"), text("value")),
                        "removed" => self.table.remove(&text("key")),
                        _ => None,
                    };
                    return Ok(Some((name, data)));
                }
            }
        }
        Ok(None)
    }

    /// The next event, as its name and then its key and its value or reason.
    #[track_caller]
    pub fn next(&mut self) -> String {
        let (name, data) = self.try_next().unwrap().expect("the watch has ended");
        let fields = ["key", "value", "reason", "kind"].map(|field| data[field].as_str());
        Vec::from_iter([Some(&*name)].into_iter().chain(fields).flatten()).join(" ")
    }

    /// The events before `caught-up`.
    #[track_caller]
    pub fn catch_up(&mut self) -> Vec<String> {
        std::iter::repeat_with(|| self.next()).take_while(|it| it != "caught-up").collect()
    }
}
