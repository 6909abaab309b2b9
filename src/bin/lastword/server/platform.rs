//! The threads and sockets on which a cluster's node runs. They are its own, so that clients can
//! never take what replication and elections need.

use std::io;
use std::panic::resume_unwind;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::net::{TcpListener, TcpStream, lookup_host};
use tokio::runtime::{Builder, Handle, Runtime};
use tokio::sync::{Semaphore, watch};
use tokio::task::JoinSet;

use super::cluster::host::{Accepted, Job, MAX_CLIENT_JOBS, Platform, Stream};
use super::cluster::{Host, JobLength};
use super::config::MAX_THREADS;
use super::net::{self, PeerTls};
use super::service::random_bytes;
use super::short_calls::ShortCalls;

const THREAD_NAME: &str = "cluster";
/// Short jobs and those for clients have limits, which leave the rest to Raft's log and replication.
const BLOCKING_THREADS: usize = MAX_THREADS + MAX_CLIENT_JOBS + 12;
/// Six with each of 16 peers.
const CONNECTIONS: usize = 96;

/// How peers prove themselves to each other.
#[derive(Clone)]
pub enum PeerSecurity {
    Tls(Arc<PeerTls>),
    /// They do not, so this node talks to none on another machine.
    Loopback,
    Insecure,
}

/// Dropping it ends the node's tasks, and waits for its calls into the store.
pub struct NodeRuntime {
    pub host: Host,
    runtime: Runtime,
    has_panicked: watch::Receiver<bool>,
}

struct Sockets {
    runtime: Handle,
    short_calls: ShortCalls,
    client_jobs: Arc<Semaphore>,
    listener: TcpListener,
    security: PeerSecurity,
}

impl NodeRuntime {
    /// The descriptors that it needs. A call into the store may open three.
    pub const FILES: usize = 3 * BLOCKING_THREADS + CONNECTIONS;

    pub fn start(listener: std::net::TcpListener, security: PeerSecurity) -> io::Result<Self> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let runtime = Builder::new_multi_thread()
            .worker_threads((cores / 2).clamp(1, 8))
            .max_blocking_threads(BLOCKING_THREADS)
            .thread_name(THREAD_NAME)
            .enable_all()
            .build()?;
        let (listener, handle) =
            (runtime.block_on(async { net::tcp_listener(listener) })?, runtime.handle());
        let short_calls = ShortCalls::on(handle.clone());
        let client_jobs = Arc::new(Semaphore::new(MAX_CLIENT_JOBS));
        let sockets =
            Sockets { runtime: handle.clone(), short_calls, client_jobs, listener, security };
        let host = Host::new(Arc::new(sockets), handle.clone());
        Ok(Self { host, runtime, has_panicked: watch_for_panics() })
    }

    /// Runs a future here, whichever runtime awaits it. Dropping the result cancels it.
    pub fn run<T: Send + 'static, F: Future<Output = T> + Send + 'static>(
        &self,
        future: F,
    ) -> impl Future<Output = T> + use<T, F> {
        run_on(self.runtime.handle(), future)
    }

    /// Resolves if one of the node's tasks has panicked. The process must then end, so that other
    /// nodes take over.
    pub async fn panicked(&self) {
        _ = self.has_panicked.clone().wait_for(|it| *it).await;
    }
}

fn watch_for_panics() -> watch::Receiver<bool> {
    let ((sender, receiver), report) = (watch::channel(false), std::panic::take_hook());
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        if std::thread::current().name() == Some(THREAD_NAME) {
            sender.send_replace(true);
        }
    }));
    receiver
}

fn run_on<T: Send + 'static, F: Future<Output = T> + Send + 'static>(
    runtime: &Handle,
    future: F,
) -> impl Future<Output = T> + use<T, F> {
    let mut task = JoinSet::new();
    task.spawn_on(future, runtime);
    async move {
        match task.join_next().await {
            Some(Ok(value)) => value,
            Some(Err(error)) if error.is_panic() => resume_unwind(error.into_panic()),
            // The runtime is shutting down, and so is the process.
            _ => std::future::pending().await,
        }
    }
}

impl Platform for Sockets {
    fn run(&self, length: JobLength, job: Job) -> BoxFuture<'static, ()> {
        match length {
            JobLength::Short => {
                let calls = self.short_calls.clone();
                async move { calls.run(job).await }.boxed()
            }
            JobLength::Long => self.runtime.spawn_blocking(job).map(drop).boxed(),
            JobLength::ForClient => {
                let (runtime, jobs) = (self.runtime.clone(), Arc::clone(&self.client_jobs));
                Box::pin(async move {
                    // The job holds its turn, since it goes on if its caller is dropped.
                    let turn = jobs.acquire_owned().await;
                    let job = move || {
                        job();
                        drop(turn);
                    };
                    _ = runtime.spawn_blocking(job).await;
                })
            }
        }
    }

    /// A socket belongs to the runtime on which it is made.
    fn connect(&self, address: &str) -> BoxFuture<'static, io::Result<Box<dyn Stream>>> {
        run_on(&self.runtime, connect(address.into(), self.security.clone())).boxed()
    }

    fn accept(&self) -> BoxFuture<'_, io::Result<Accepted>> {
        Box::pin(async {
            let (stream, security) =
                (net::Listener::try_accept(&self.listener).await?, self.security.clone());
            let secure = async move {
                Ok(match security {
                    PeerSecurity::Tls(tls) => {
                        Box::new(tls.accept(stream).await?) as Box<dyn Stream>
                    }
                    _ => Box::new(stream),
                })
            };
            Ok(secure.boxed())
        })
    }

    fn random(&self) -> u64 {
        u64::from_le_bytes(random_bytes())
    }
}

async fn connect(address: String, security: PeerSecurity) -> io::Result<Box<dyn Stream>> {
    let resolved = Vec::from_iter(lookup_host(&address).await?);
    if matches!(security, PeerSecurity::Loopback) && !resolved.iter().all(net::is_loopback) {
        let text = "it is not a loopback address, and this node has no TLS for peers (--peer-ca)";
        return Err(io::Error::new(io::ErrorKind::PermissionDenied, text));
    }
    let stream = TcpStream::connect(&*resolved).await?;
    stream.set_nodelay(true)?;
    let host = address.rsplit_once(':').map_or(&*address, |it| it.0).trim_matches(['[', ']']);
    Ok(match security {
        PeerSecurity::Tls(tls) => Box::new(tls.connect(host, stream).await?),
        _ => Box::new(stream),
    })
}
