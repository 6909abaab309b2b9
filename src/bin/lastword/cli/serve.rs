//! `serve`: turns the arguments into a configuration, sockets and a store for the server.

use std::net::{SocketAddr, TcpListener};
use std::num::NonZeroUsize;
use std::time::Duration;

use lastword::{OpenMode, StoreConfig};

use super::context::Context;
use crate::output::log::{LogLevel, ServerLog};
use crate::process::failure::{Failure, Result};
use crate::process::interrupt::{Interrupt, POLL};
use crate::process::{descriptors, socket};
use crate::server::{self, Address, DescriptorPlan, MemoryBudget, ServerConfig, Sockets};

/// Serve the store to Kafka clients, to the other commands, and with --http to curl and browsers
#[derive(clap::Args)]
#[command(after_help = "Examples:
  lastword serve
  kcat -b 127.0.0.1:9092 -C -t prices
  lastword serve --http 127.0.0.1:8080
  curl 127.0.0.1:8080/v1/topics/prices/keys/AAPL")]
pub struct ServeArgs {
    /// Where to listen for Kafka clients. There is no authentication: whoever can connect can read and delete
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:9092")]
    listen: String,

    /// The address that clients are told to use [default: the one that they connected to]
    #[arg(long, value_name = "HOST:PORT", value_parser = address)]
    advertise: Option<Address>,

    /// Make topics and groups on demand in this run, even if the store's settings turn that off
    #[arg(long)]
    auto_create: bool,

    /// Also serve the table, the console and the metrics over HTTP, with no authentication either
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
    limits: ServeLimits,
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
    named.chain(args.http_hosts.clone()).collect()
}

pub fn run(context: &Context, args: ServeArgs) -> Result {
    server::release_large_buffers();
    let log = ServerLog::start(args.log_level)
        .map_err(|error| Failure::other(format!("cannot start the log: {error}")))?;
    let interrupt = Interrupt::catch()?;
    let hosts = own_names(&args);
    let ServeArgs { listen, advertise, auto_create, http, metrics, limits, .. } = args;
    let config = ServerConfig {
        dir: context.dir.clone(),
        hosts,
        advertise,
        max_memory_bytes: limits.max_memory_bytes,
        max_request_bytes: limits.max_request_bytes,
        max_decompressed_bytes: limits.max_decompressed_bytes,
        max_connections: limits.max_connections.get(),
        idle_timeout: limits.idle_timeout,
        descriptors: plan_descriptors(limits.max_connections.get())?,
    };
    let bind_if_given = |address: Option<String>| address.as_deref().map(bind).transpose();
    let (kafka, http, metrics) = (bind(&listen)?, bind_if_given(http)?, bind_if_given(metrics)?);
    let (version, dir) = (env!("CARGO_PKG_VERSION"), &context.dir);
    tracing::info!(version, ?dir, pid = std::process::id(), "starting");
    let options = context
        .running(OpenMode::Create)
        .config(move |stored| store_config(stored, auto_create))
        .max_open_files(config.descriptors.cached_files);
    let shutdown = async {
        while !interrupt.requested() {
            tokio::time::sleep(POLL).await;
        }
    };
    context.with_store(options, |store| {
        let socket = socket::bind(dir).inspect_err(|error| {
            tracing::warn!(
                "cannot make a socket in the store's directory, so other commands can change the \
                 store only with --server: {error}"
            );
        });
        let (socket, _file) = socket.ok().unzip();
        let sockets = Sockets { kafka, http, metrics, store: socket };
        announce(&log, &sockets)?;
        server::run(store.clone(), config, sockets, shutdown)
            .map_err(|error| Failure::other(format!("cannot serve: {error}")))
    })?;
    tracing::info!("the store is closed");
    Ok(())
}

/// Scripts parse the bare lines, and take the last to mean that the server is ready.
fn announce(log: &ServerLog, sockets: &Sockets) -> Result {
    let if_bound = |socket: &Option<TcpListener>| socket.as_ref().map(checked_address).transpose();
    let (kafka, http, metrics) =
        (checked_address(&sockets.kafka)?, if_bound(&sockets.http)?, if_bound(&sockets.metrics)?);
    tracing::info!(%kafka, http = http.map(display), metrics = metrics.map(display), "serving");
    if let Some(metrics) = metrics {
        log.announce(format_args!("metrics at http://{metrics}/metrics"));
    }
    if let Some(http) = http {
        log.announce(format_args!("console at http://{http}/"));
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

fn plan_descriptors(wanted: usize) -> Result<DescriptorPlan> {
    let limit = descriptors::raise_limit().unwrap_or(usize::MAX);
    let plan = DescriptorPlan::new(limit, wanted).ok_or_else(|| {
        Failure::other(format!(
            "only {limit} files may be open, and serving takes {}; raise \"ulimit -Hn\"",
            DescriptorPlan::MIN_LIMIT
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

fn bind(address: &str) -> Result<TcpListener> {
    TcpListener::bind(address).map_err(|error| {
        let text = format!("cannot listen on {address}: {error}");
        match error.kind() {
            std::io::ErrorKind::InvalidInput => Failure::usage(text + "; expected HOST:PORT"),
            _ => Failure::other(text),
        }
    })
}

/// The socket's address, with a warning if other machines can reach it.
fn checked_address(socket: &TcpListener) -> Result<SocketAddr> {
    let address = socket.local_addr().map_err(Failure::other)?;
    if is_exposed(address) {
        tracing::warn!(
            "{address} is not a loopback address, and lastword has no authentication or \
             encryption: whoever can reach it has full access"
        );
    }
    Ok(address)
}

fn is_exposed(address: SocketAddr) -> bool {
    !address.ip().to_canonical().is_loopback()
}

#[cfg(test)]
mod tests {
    use super::is_exposed;

    #[test]
    fn only_an_address_off_loopback_is_warned_of() {
        let warned = |address: &str| is_exposed(address.parse().unwrap());
        assert!(["0.0.0.0:9092", "[::]:9092", "192.0.2.1:9092"].into_iter().all(warned));
        assert!(!["127.0.0.1:1", "[::1]:1", "[::ffff:127.0.0.1]:1"].into_iter().any(warned));
    }
}
