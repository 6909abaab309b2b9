//! `serve`: turns the arguments into a configuration, sockets and a store for the server.

mod cluster;
mod damaged;
mod instance;
mod listeners;

use std::net::TcpListener;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use lastword::{OpenMode, StoreConfig};

use super::context::{Context, retry_if_stale};
use crate::output::log::{LogLevel, ServerLog};
use crate::process::descriptors;
use crate::process::failure::{Failure, Result, Status};
use crate::process::interrupt::Interrupt;
use crate::server::{self, Address, DescriptorPlan, MemoryBudget, ServerConfig, Sockets};
use crate::server::{NodeRuntime, Security, Tls};
use cluster::{ClusterArgs, NodePlan};
use instance::{Instance, Signals};
use listeners::{ListenAddress, Protection};

/// Serve the store to Kafka clients, to the other commands, and with --http to curl and browsers
#[derive(clap::Args)]
#[command(after_help = "Examples:
  lastword serve
  kcat -b 127.0.0.1:9092 -C -t prices
  lastword serve --http 127.0.0.1:8080
  curl 127.0.0.1:8080/v1/topics/prices/keys/AAPL
  lastword serve --listen 0.0.0.0:9092 --tls-cert cert.pem --tls-key key.pem
  lastword serve --node-id 1 --peers 1=127.0.0.1:7001,2=127.0.0.1:7002,3=127.0.0.1:7003")]
pub struct ServeArgs {
    /// Where to listen for Kafka clients. Beyond loopback, any listener needs TLS and a user
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:9092")]
    listen: String,

    /// The address that clients are told to use [default: the one that they connected to]
    #[arg(long, value_name = "HOST:PORT", value_parser = address)]
    advertise: Option<Address>,

    /// Make topics and groups on demand in this run, even if the store's settings turn that off
    #[arg(long)]
    auto_create: bool,

    /// Also serve the table, the console and the metrics over HTTP
    #[arg(long, value_name = "ADDR")]
    http: Option<String>,

    /// A further name by which HTTP clients reach the server, such as that of a proxy
    #[arg(long = "http-host", value_name = "NAME", value_parser = host_name)]
    http_hosts: Vec<String>,

    /// Also serve just /metrics and /healthz, on a listener that a full server does not hold up
    #[arg(long, value_name = "ADDR")]
    metrics: Option<String>,

    /// The least severe events to log on standard error
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    log_level: LogLevel,

    #[command(flatten)]
    security: ServeSecurity,

    #[command(flatten)]
    cluster: ClusterArgs,

    #[command(flatten)]
    limits: ServeLimits,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Security")]
struct ServeSecurity {
    /// Use TLS on every network listener, with this certificate and its chain. SIGHUP reads it again
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,

    /// The certificate's private key. Both files are in PEM form
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,

    /// Listen beyond loopback even with no TLS or no user. With no user, whoever can connect can read and delete
    #[arg(long)]
    insecure: bool,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Limits")]
struct ServeLimits {
    /// The most memory for all requests and responses together. At this bound clients wait
    #[arg(long, value_name = "SIZE", default_value = "256MiB", value_parser = memory_size)]
    max_memory_bytes: usize,

    /// The largest request
    #[arg(long, value_name = "SIZE", default_value = "32MiB", value_parser = positive_size)]
    max_request_bytes: usize,

    /// The most memory that one request's batches may take when unpacked
    #[arg(long, value_name = "SIZE", default_value = "64MiB", value_parser = positive_size)]
    max_decompressed_bytes: usize,

    /// The most Kafka and HTTP connections at once. Fewer are taken if `ulimit -Hn` leaves the store too little
    #[arg(long, value_name = "N", default_value = "768")]
    max_connections: NonZeroUsize,

    /// Close a connection that sends no whole request, or takes no response, for this long
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = positive_time)]
    idle_timeout: Duration,
}

fn positive_size(text: &str) -> Result<usize, String> {
    let size = lastword::parse_size(text).map_err(|error| error.to_string())?;
    let size = usize::try_from(size).ok();
    size.filter(|&size| size > 0).ok_or_else(|| "it must be at least one byte".into())
}

fn memory_size(text: &str) -> Result<usize, String> {
    let size = Some(positive_size(text)?).filter(|&size| size >= MemoryBudget::MIN_BYTES);
    size.ok_or_else(|| "it must be at least 1MiB".into())
}

fn positive_time(text: &str) -> Result<Duration, String> {
    let time = Some(lastword::parse_duration(text).map_err(|error| error.to_string())?);
    time.filter(|time| !time.is_zero()).ok_or_else(|| "it must be more than zero".into())
}

fn address(text: &str) -> Result<Address, &'static str> {
    let address = text.rsplit_once(':').and_then(|(host, port)| {
        Some(Address { host: host.trim_matches(['[', ']']).into(), port: port.parse().ok()? })
    });
    address
        .filter(|address| !address.host.is_empty() && address.port != 0)
        .ok_or("expected a host and a port, such as broker.example:9092")
}

fn host_name(text: &str) -> Result<String, &'static str> {
    let is_name =
        !text.is_empty() && text.chars().all(|it| it.is_ascii_alphanumeric() || "-._".contains(it));
    is_name
        .then(|| text.into())
        .ok_or("expected a name with no scheme and no port, such as db.example")
}

/// The names that the operator has given the server in any way, and that of the machine.
fn own_names(args: &ServeArgs) -> Vec<String> {
    let listeners = args.http.iter().chain(&args.metrics).filter_map(|it| address(it).ok());
    let named = listeners.chain(args.advertise.clone()).map(|address| address.host);
    #[cfg(unix)]
    let named = named.chain([rustix::system::uname().nodename().to_string_lossy().into()]);
    named.chain(args.cluster.own_host()).chain(args.http_hosts.clone()).collect()
}

pub fn run(context: &Context, args: ServeArgs) -> Result {
    server::release_large_buffers();
    let log = ServerLog::start(args.log_level)
        .map_err(|error| Failure::other(format!("cannot start the log: {error}")))?;
    let interrupt = Interrupt::catch()?;
    let hosts = own_names(&args);
    let ServeArgs {
        listen, advertise, auto_create, http, metrics, security, cluster, limits, ..
    } = args;
    let ServeSecurity { tls_cert, tls_key, insecure } = security;
    let identity = tls_cert.zip(tls_key);
    let node = cluster.plan(identity.clone(), insecure)?;
    let for_node = node.as_ref().map_or(0, |_| NodeRuntime::FILES);
    let config = ServerConfig {
        dir: context.dir.clone(),
        hosts,
        advertise,
        max_memory_bytes: limits.max_memory_bytes,
        max_request_bytes: limits.max_request_bytes,
        max_decompressed_bytes: limits.max_decompressed_bytes,
        max_connections: limits.max_connections.get(),
        idle_timeout: limits.idle_timeout,
        descriptors: plan_descriptors(limits.max_connections.get(), for_node)?,
    };
    let tls = identity.map(|(it, key)| Tls::load(it, key).map(Arc::new)).transpose()?;
    let has_tls = tls.is_some();
    let signals = Signals::new(interrupt, tls, node.as_ref().and_then(NodePlan::tls))?;
    let resolve = |address: Option<String>| address.map(ListenAddress::resolve).transpose();
    let (kafka, http, metrics) =
        (ListenAddress::resolve(listen)?, resolve(http)?, resolve(metrics)?);
    let exposed = [&kafka].into_iter().chain(&http).chain(&metrics).find(|it| it.is_exposed());
    let exposed = exposed.map(|it| &it.given);
    if let Some(address) = exposed {
        let has_user = match node {
            // It learns the users from its cluster, and admits nobody while there are none. With
            // --insecure this only chooses a warning, which must not keep a damaged node from healing.
            Some(_) => !insecure || has_user(context).unwrap_or(false),
            None => has_user(context)?,
        };
        check_protection(address, Protection { has_tls, has_user }, insecure)?;
    }
    let bind =
        |address: &Option<ListenAddress>| address.as_ref().map(ListenAddress::bind).transpose();
    let (kafka, http, metrics) = (kafka.bind()?, bind(&http)?, bind(&metrics)?);
    let listening = node.map(NodePlan::listen).transpose()?;
    let (version, dir) = (env!("CARGO_PKG_VERSION"), &context.dir);
    tracing::info!(version, ?dir, pid = std::process::id(), "starting");
    let options = context
        .running(OpenMode::Create)
        .config(move |stored| store_config(stored, auto_create))
        .max_open_files(config.descriptors.cached_files);
    let (sockets, needs_user) =
        (Sockets { kafka, http, metrics, store: None }, exposed.is_some() && !insecure);
    let instance = Instance { context, log: &log, config, sockets, signals: &signals, needs_user };
    match listening {
        Some(listening) => instance.run_as(listening, &options),
        None => instance.run_alone(&options),
    }?;
    tracing::info!("the store is closed");
    Ok(())
}

/// It creates no store, so that a refusal leaves nothing behind.
fn has_user(context: &Context) -> Result<bool> {
    match retry_if_stale(|| Ok(context.open_read_only()?.users.list()?)) {
        Err(failure) if failure.status == Status::Usage => Ok(false),
        users => Ok(!users?.users.is_empty()),
    }
}

fn check_protection(address: &str, protection: Protection, insecure: bool) -> Result {
    let Some(missing) = protection.missing() else { return Ok(()) };
    let text = format!("{address} is not a loopback address, and the server lacks {missing}");
    if !insecure {
        return Err(Failure::usage(text).and("pass --insecure to listen there anyway"));
    }
    let risk = if protection.has_user {
        "read and change the traffic"
    } else {
        "read and delete everything"
    };
    tracing::warn!("{text}: whoever can reach it can {risk}");
    Ok(())
}

/// Scripts parse the bare lines, and take the last to mean that the server is ready.
fn announce(log: &ServerLog, sockets: &Sockets, security: &Security) -> Result {
    let address = |socket: &TcpListener| socket.local_addr().map_err(Failure::other);
    let (tls, login) = (security.tls.is_some(), !security.logins.admits_anonymous());
    let scheme = if tls { "https" } else { "http" };
    let if_bound = |socket: &Option<TcpListener>| socket.as_ref().map(address).transpose();
    let (kafka, http, metrics) =
        (address(&sockets.kafka)?, if_bound(&sockets.http)?, if_bound(&sockets.metrics)?);
    tracing::info!(%kafka, http = http.map(display), metrics = metrics.map(display), tls, login, "serving");
    if let Some(metrics) = metrics {
        log.announce(format_args!("metrics at {scheme}://{metrics}/metrics"));
    }
    if let Some(http) = http {
        log.announce(format_args!("console at {scheme}://{http}/"));
    }
    log.announce(format_args!("listening on {kafka}"));
    Ok(())
}

/// The store's settings for this run.
fn store_config(stored: StoreConfig, auto_create: bool) -> StoreConfig {
    let mut config = stored.with_defaults(server::store_defaults());
    if auto_create {
        config = config.group_auto_create(true).auto_create_topics(true);
    }
    // With no threads the store would do none of the syncs that produces wait for.
    config.compaction_threads = config.compaction_threads.max(1);
    config
}

fn plan_descriptors(wanted: usize, for_node: usize) -> Result<DescriptorPlan> {
    let limit = descriptors::raise_limit().unwrap_or(usize::MAX);
    let plan = DescriptorPlan::new(limit.saturating_sub(for_node), wanted).ok_or_else(|| {
        Failure::other(format!(
            "only {limit} files may be open, and serving takes {}; raise \"ulimit -Hn\"",
            DescriptorPlan::MIN_LIMIT + for_node
        ))
    })?;
    if plan.connections < wanted {
        tracing::warn!(
            "only {limit} files may be open, so at most {} connections are taken; raise \
             \"ulimit -Hn\"",
            plan.connections
        );
    }
    Ok(plan)
}
