//! The options that every command shares, and the ways to reach the store that they name.

use std::path::PathBuf;
use std::sync::OnceLock;

use lastword::{CompactionStart, ErrorKind, OpenMode, OpenOptions, Store};

use super::{backend::Backend, password};
use crate::client::{Client, Endpoint, ServerUrl};
use crate::output;
use crate::process::failure::{Failure, Result};
use crate::process::{descriptors, socket};
use crate::server::cluster::consensus;
use crate::server::service::{STALE_RETRIES, Service, check_user_name};

/// The descriptors that a reader keeps for everything but the store's file cache.
const SPARE_DESCRIPTORS: usize = 32;
const USE_A_NODE: &str = "start that node, or name another with --server";

#[derive(clap::Args)]
#[command(next_help_heading = "Store")]
pub struct Context {
    /// The store's directory
    #[arg(long, global = true, env = "LASTWORD_DIR", default_value = "./lastword-data")]
    pub dir: PathBuf,

    /// In place of a directory, the address of `serve --http`, such as http://127.0.0.1:8080
    #[arg(long, global = true, value_name = "URL")]
    pub server: Option<String>,

    /// The user for --server. Its password is taken from LASTWORD_PASSWORD, or else asked for [default: LASTWORD_USER]
    #[arg(long, global = true, value_name = "NAME")]
    user: Option<String>,

    /// The certificates to trust for an https:// server, in PEM form [default: the system's]
    #[arg(long, global = true, env = "LASTWORD_TLS_CA", value_name = "FILE")]
    tls_ca: Option<PathBuf>,

    /// It is kept, so that a command asks for its password once.
    #[arg(skip)]
    endpoint: OnceLock<Endpoint>,

    /// Do not compact in the background during `produce` and `serve`
    #[arg(long, global = true)]
    pub no_compactor: bool,
}

impl Context {
    /// The server that `--server` names.
    pub fn remote(&self) -> Result<Option<Client>> {
        let Some(url) = &self.url()? else { return Ok(None) };
        let endpoint = self.endpoint.get().cloned().map_or_else(|| self.endpoint_of(url), Ok)?;
        Ok(Some(Client::connect(self.endpoint.get_or_init(|| endpoint).clone())?))
    }

    /// It is parsed here, since the parser of arguments would quote a password in it.
    fn url(&self) -> Result<Option<ServerUrl>> {
        let url = self.server.as_deref().map(str::parse).transpose();
        url.map_err(|cause| Failure::usage(format!("invalid value for --server: {cause}")))
    }

    /// Refuses `--user` where the command would not run as that user.
    pub fn check_user(&self) -> Result {
        let text = "--user needs --server: in the store's directory a command may do everything";
        (self.user.is_none() || self.server.is_some())
            .then_some(())
            .ok_or_else(|| Failure::usage(text))
    }

    fn endpoint_of(&self, url: &ServerUrl) -> Result<Endpoint> {
        let login = |user| {
            check_user_name(user)?;
            self.check_private().and_then(|()| Ok((user, password::read_own(user)?)))
        };
        let user = self.user.clone().or_else(|| std::env::var("LASTWORD_USER").ok());
        let login = user.as_deref().filter(|user| !user.is_empty()).map(login).transpose()?;
        Endpoint::network(url.clone(), self.tls_ca.as_deref(), login)
    }

    /// Refuses to send a password where others could read it.
    pub fn check_private(&self) -> Result {
        let text =
            "a password goes to another machine only over TLS: give --server an https:// address";
        self.url()?
            .as_ref()
            .is_none_or(ServerUrl::is_private)
            .then_some(())
            .ok_or_else(|| Failure::usage(text))
    }

    /// The server that holds the directory. A dead one leaves a socket on which nobody answers.
    pub fn own_server(&self) -> Option<Client> {
        let has_socket = self.dir.join(socket::FILE_NAME).exists();
        has_socket.then(|| Client::connect(Endpoint::Store(self.dir.clone())).ok())?
    }

    fn any_server(&self) -> Result<Option<Client>> {
        Ok(self.remote()?.or_else(|| self.own_server()))
    }

    /// For a short read. Without a server it opens the store read-only, beside any writer.
    pub fn read(&self) -> Result<Backend> {
        self.any_server()?.map_or_else(|| self.read_long(), |client| Ok(Backend::Remote(client)))
    }

    /// For a long read. It uses the files where it can, so that it costs a server nothing and
    /// outlasts its restart.
    pub fn read_long(&self) -> Result<Backend> {
        if let Some(client) = self.remote()? {
            return Ok(Backend::Remote(client));
        }
        let store = self.open_store_read_only()?;
        match self.check_standalone(&store, USE_A_NODE) {
            Ok(()) => Ok(Backend::Local(Service::new(store))),
            Err(refusal) => self.own_server().map(Backend::Remote).ok_or(refusal),
        }
    }

    /// Refuses a cluster's node, whose store has only some of the queues, and may be behind.
    pub fn check_standalone(&self, store: &Store, advice: &str) -> Result {
        let text = || format!("{} belongs to a node of a cluster; {advice}", self.dir.display());
        (!consensus::is_member(store)?).then_some(()).ok_or_else(|| Failure::usage(text()))
    }

    pub fn open_read_only(&self) -> Result<Service> {
        self.open_store_read_only().map(Service::new)
    }

    pub fn open_store_read_only(&self) -> Result<Store> {
        let mut options = Store::options().mode(OpenMode::ReadOnly);
        // Unsynced messages survive the writer's compaction only while their file is kept open.
        if let Some(limit) = descriptors::raise_limit() {
            options = options.max_open_files(limit.saturating_sub(SPARE_DESCRIPTORS));
        }
        self.open(&options)
    }

    pub fn open(&self, options: &OpenOptions) -> Result<Store> {
        if self.dir.is_file() {
            let dir = self.dir.display();
            return Err(Failure::usage(format!("{dir} is a file, and a store is a directory")));
        }
        options.open(&self.dir).map_err(|error| match error.kind() {
            ErrorKind::NotFound => Failure::from(error)
                .and("name one with --dir, or make one with \"lastword topic create\""),
            ErrorKind::Locked => Failure::from(error)
                .and("stop that process first; commands that only read work beside it"),
            _ => error.into(),
        })
    }

    /// Makes one change to an existing store.
    pub fn write<T>(&self, change: impl FnOnce(&Backend) -> Result<T>) -> Result<T> {
        self.write_with(without_threads(OpenMode::Existing), change)
    }

    /// Runs `work` through a server, or else on the store, which it opens with `options`.
    pub fn write_with<T>(
        &self,
        options: OpenOptions,
        work: impl FnOnce(&Backend) -> Result<T>,
    ) -> Result<T> {
        output::show_engine_warnings();
        match self.any_server()? {
            Some(client) => work(&Backend::Remote(client)),
            None => {
                let store = self.open(&options)?;
                close_after(&store, || {
                    self.check_standalone(&store, USE_A_NODE)?;
                    work(&Backend::Local(Service::new(store.clone())))
                })
            }
        }
    }

    /// The options for a long-running command: the compactor runs unless `--no-compactor` is given.
    pub fn running(&self, mode: OpenMode) -> OpenOptions {
        let compaction =
            if self.no_compactor { CompactionStart::Paused } else { CompactionStart::Running };
        Store::options().mode(mode).compaction(compaction)
    }
}

/// Runs `work`, and closes the store even if that fails.
pub fn close_after<T>(store: &Store, work: impl FnOnce() -> Result<T>) -> Result<T> {
    match (work(), store.close()) {
        (result, Ok(())) => result,
        (Ok(_), Err(error)) => Err(error.into()),
        (Err(failure), Err(error)) => Err(failure.then(error.into())),
    }
}

/// Runs a read that opens the store, and again while a concurrent writer makes it stale.
pub fn retry_if_stale<T>(read: impl Fn() -> Result<T>) -> Result<T> {
    let is_fresh =
        |result: &Result<T>| !result.as_ref().is_err_and(|it| it.kind() == Some(ErrorKind::Stale));
    (0..STALE_RETRIES).map(|_| read()).find(is_fresh).unwrap_or_else(read)
}

/// The options for a command that makes one change, and so needs no background work.
pub fn without_threads(mode: OpenMode) -> OpenOptions {
    Store::options().mode(mode).config(|config| config.compaction_threads(0))
}
