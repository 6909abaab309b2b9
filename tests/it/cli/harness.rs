//! Runs the binary on a temporary store.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tempfile::TempDir;

use super::modes::{Mode, Server};

pub type Table = BTreeMap<String, String>;

/// The number of messages and keys that [`Shell::fill`] writes.
pub const FILLED: usize = 1500;

/// A directory in which commands run. The store is `store` inside it.
pub struct Shell {
    /// While there is none, commands run as on a closed store. It is dropped before the directory.
    server: Mutex<Option<Server>>,
    serve_flags: String,
    mode: Mode,
    dir: TempDir,
}

impl Shell {
    pub fn new() -> Self {
        Mode::Closed.shell()
    }

    /// A server has made the store already. Without one there is no store yet.
    pub fn in_mode(mode: Mode, serve_flags: &str) -> Self {
        let (server, dir) = (Mutex::default(), TempDir::new().unwrap());
        let shell = Self { server, serve_flags: serve_flags.into(), mode, dir };
        shell.start_server();
        shell
    }

    pub fn start_server(&self) {
        if self.mode != Mode::Closed {
            let server = Server::start(self.command(&format!("serve {}", self.serve_flags)));
            *self.server.lock().unwrap() = Some(server);
        }
    }

    pub fn take_server(&self) -> Option<Server> {
        self.server.lock().unwrap().take()
    }

    pub fn server_address(&self) -> String {
        self.server.lock().unwrap().as_ref().unwrap().address.clone()
    }

    pub fn signal_server(&self, name: &str) {
        self.server.lock().unwrap().iter().for_each(|server| server.process.send_signal(name));
    }

    /// Stops any server for the time of `work`.
    pub fn while_closed<T>(&self, work: impl FnOnce() -> T) -> T {
        let was_served = self.take_server().map(Server::stop).is_some();
        let result = work();
        if was_served {
            self.start_server();
        }
        result
    }

    /// Writes the store through the library, with no compaction in the background.
    pub fn with_store(&self, work: impl FnOnce(&lastword::Store)) {
        let options = lastword::Store::options().compaction(lastword::CompactionStart::Paused);
        self.while_closed(|| {
            let store = options.open(self.path("store")).unwrap();
            work(&store);
            store.close().unwrap();
        });
    }

    /// With a topic `t`, created with these options.
    pub fn with_topic(options: &str) -> Self {
        Mode::Closed.with_topic(options)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::write(self.path(name), bytes).unwrap();
    }

    /// The binary with the words of `line` as arguments, where `''` is an empty one.
    /// A line that has its own `--dir` or `--server` goes there in every mode.
    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_lastword"));
        command.current_dir(self.dir.path()).env("LASTWORD_DIR", "store");
        if let Some(server) = &*self.server.lock().unwrap()
            && self.mode == Mode::Remote
        {
            // No store can be opened or made there.
            command.env("LASTWORD_DIR", "/dev/null/store");
            if !line.split_whitespace().any(|word| ["--dir", "--server"].contains(&word)) {
                command.args(["--server", &format!("http://{}", server.address)]);
            }
        }
        command.args(line.split_whitespace().map(|word| if word == "''" { "" } else { word }));
        for name in
            ["CLICOLOR_FORCE", "NO_COLOR", "LASTWORD_USER", "LASTWORD_PASSWORD", "LASTWORD_TLS_CA"]
        {
            command.env_remove(name);
        }
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    pub fn start(&self, line: &str) -> Running {
        Running::from(self.command(line))
    }

    pub fn run(&self, line: &str) -> Ended {
        self.start(line).wait()
    }

    pub fn pipe(&self, input: impl AsRef<[u8]>, line: &str) -> Ended {
        let mut running = self.start(line);
        let (mut stdin, input) = (running.child.stdin.take().unwrap(), input.as_ref());
        std::thread::scope(|scope| {
            // A command that stops at a bad line leaves the rest unread.
            scope.spawn(move || stdin.write_all(input));
            running.wait()
        })
    }

    /// Gives `t` more bytes than the pipes and sockets on their way to a test can hold.
    pub fn fill(&self) {
        let value = "v".repeat(16 << 10);
        let keys = Vec::from_iter((0..FILLED).map(|n| format!("key-{n}")));
        let messages =
            Vec::from_iter(keys.iter().map(|key| lastword::NewMessage::new(key, &value)));
        self.run("topic alter t --set compression.type=none").ok();
        self.with_store(|store| {
            let topic = store.topic("t").unwrap();
            messages.chunks(100).for_each(|batch| _ = topic.append_batch(batch).unwrap());
        });
    }

    pub fn table(&self) -> Table {
        let rows = self.run("table t").rows();
        let table = replay(&rows);
        assert_eq!(table.len(), rows.len(), "the table repeats a key or shows a tombstone");
        table
    }

    pub fn queues(&self) -> Vec<Value> {
        self.run("stats t --json").rows()[0]["queues"].as_array().unwrap().clone()
    }

    /// The sum of one figure over the queues of `t`.
    pub fn total(&self, figure: &str) -> u64 {
        self.queues().iter().map(|queue| queue[figure].as_u64().unwrap()).sum()
    }

    /// Every file of the store with its bytes.
    pub fn files(&self) -> BTreeMap<PathBuf, Vec<u8>> {
        files_under(&self.path("store"))
    }

    /// The same without the status that a server publishes when it likes.
    pub fn stored_files(&self) -> BTreeMap<PathBuf, Vec<u8>> {
        let mut files = self.files();
        if self.mode != Mode::Closed {
            files.retain(|path, _| path.with_extension("") != self.path("store/status"));
        }
        files
    }

    pub fn segments(&self) -> Vec<PathBuf> {
        self.files().into_keys().filter(|path| path.extension() == Some("seg".as_ref())).collect()
    }

    /// Flips a bit of `text` where a segment holds it, and returns that segment's name.
    pub fn damage(&self, text: &str) -> String {
        self.while_closed(|| self.flip_bit(text))
    }

    fn flip_bit(&self, text: &str) -> String {
        for path in self.segments() {
            let mut bytes = fs::read(&path).unwrap();
            if let Some(at) = bytes.windows(text.len()).position(|w| w == text.as_bytes()) {
                bytes[at] ^= 1;
                fs::write(&path, bytes).unwrap();
                return path.file_name().unwrap().to_str().unwrap().to_owned();
            }
        }
        panic!("no segment holds {text}");
    }
}

fn files_under(path: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| files_under(&entry.unwrap().path())).collect(),
        // A server's socket has no bytes, and its temporary files come and go.
        Err(_) => fs::read(path).map(|bytes| (path.to_owned(), bytes)).into_iter().collect(),
    }
}

/// Every directory and file from `path` down, itself included.
pub fn tree(path: &Path) -> Vec<PathBuf> {
    let children = fs::read_dir(path).into_iter().flatten().flatten();
    children.flat_map(|entry| tree(&entry.path())).chain([path.to_owned()]).collect()
}

/// For a change in another process that no pipe tells of. The limit only ends a test that hangs.
#[track_caller]
#[allow(clippy::disallowed_methods, reason = "other processes run on real time")]
pub fn wait_until(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < Duration::from_secs(120), "it never happened");
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// A command that is still running. It is killed when dropped.
pub struct Running {
    pub child: Child,
    stdout: Option<BufReader<ChildStdout>>,
}

impl From<Command> for Running {
    fn from(mut command: Command) -> Self {
        let mut child = command.spawn().unwrap();
        Self { stdout: child.stdout.take().map(BufReader::new), child }
    }
}

impl Running {
    pub fn send(&mut self, input: &str) {
        self.child.stdin.as_mut().unwrap().write_all(input.as_bytes()).unwrap();
    }

    /// Waits for the next line of output.
    #[track_caller]
    pub fn row(&mut self) -> Value {
        serde_json::from_str(&self.line()).unwrap()
    }

    #[track_caller]
    pub fn line(&mut self) -> String {
        let mut line = String::new();
        if self.stdout.as_mut().unwrap().read_line(&mut line).unwrap() == 0 {
            panic!("the command ended: {:?}", self.wait());
        }
        line
    }

    pub fn close_output(&mut self) {
        self.stdout = None;
    }

    /// Sends a signal, and waits for the end with standard input still open.
    #[cfg(unix)]
    pub fn signal(&mut self, name: &str) -> Ended {
        let _open = self.child.stdin.take();
        self.send_signal(name);
        self.wait()
    }

    pub fn send_signal(&self, name: &str) {
        send_signal(&self.child, name);
    }

    pub fn wait(&mut self) -> Ended {
        self.child.stdin = None;
        let (mut stdout, mut stderr) = (Vec::new(), String::new());
        let mut errors = self.child.stderr.take().unwrap();
        // Either may be more than a pipe holds.
        std::thread::scope(|scope| {
            scope.spawn(|| errors.read_to_string(&mut stderr).unwrap());
            if let Some(output) = &mut self.stdout {
                output.read_to_end(&mut stdout).unwrap();
            }
        });
        Ended { status: self.child.wait().unwrap().code(), stdout, stderr }
    }
}

pub fn send_signal(child: &Child, name: &str) {
    let kill = format!("kill -{name} {}", child.id());
    assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[derive(Debug)]
#[must_use]
pub struct Ended {
    pub status: Option<i32>,
    pub stdout: Vec<u8>,
    pub stderr: String,
}

impl Ended {
    /// The output of a command that must have succeeded.
    #[track_caller]
    pub fn ok(&self) -> String {
        assert_eq!(self.status, Some(0), "{}", self.stderr);
        String::from_utf8(self.stdout.clone()).unwrap()
    }

    #[track_caller]
    pub fn rows(&self) -> Vec<Value> {
        self.ok();
        self.printed()
    }

    /// The lines of output, however the command ended.
    pub fn printed(&self) -> Vec<Value> {
        let text = str::from_utf8(&self.stdout).unwrap();
        text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    #[track_caller]
    pub fn prints(&self, parts: &[&str]) {
        assert_has(&self.ok(), parts);
    }

    #[track_caller]
    pub fn fails(&self, status: i32, parts: &[&str]) {
        assert_eq!(self.status, Some(status), "{}", self.stderr);
        assert_has(&self.stderr, parts);
    }

    #[track_caller]
    pub fn offsets(&self) -> Vec<u64> {
        self.rows().iter().map(|row| row["offset"].as_u64().unwrap()).collect()
    }
}

#[track_caller]
pub fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in:\n{text}");
    }
}

pub fn lines(messages: &[Value]) -> String {
    messages.iter().map(|message| format!("{message}\n")).collect()
}

/// Updates and deletes of `keys` keys, the same for the same arguments.
pub fn history(count: usize, keys: usize) -> Vec<Value> {
    let mut random = fastrand::Rng::with_seed(7);
    let message = |n| {
        let key = format!("key-{}", random.usize(..keys));
        json!({"key": key, "value": (random.u8(..8) > 0).then(|| format!("value-{n:06}"))})
    };
    (0..count).map(message).collect()
}

pub fn replay(messages: &[Value]) -> Table {
    let mut table = Table::new();
    for message in messages {
        let key = message["key"].as_str().unwrap().to_owned();
        match message["value"].as_str() {
            Some(value) => table.insert(key, value.to_owned()),
            None => table.remove(&key),
        };
    }
    table
}
