//! A node's threads, sockets and randomness, on a turmoil host.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use lastword::sim::SimDisk;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, mpsc, watch};
use turmoil::net::TcpStream;

use crate::cluster::host::{Accepted, Job, JobLength, Platform, Stream};

pub struct SimPlatform {
    pub random: Mutex<fastrand::Rng>,
    pub accepted: tokio::sync::Mutex<mpsc::UnboundedReceiver<TcpStream>>,
    pub is_paused: watch::Receiver<bool>,
    pub is_disk_hanging: watch::Receiver<bool>,
    pub power: Arc<Power>,
    pub client_jobs: Arc<Semaphore>,
}

/// Tells whether a disk's fault has ended the process.
pub struct Power {
    disk: SimDisk,
    ends: u64,
}

impl Power {
    pub fn of(disk: &SimDisk) -> Arc<Self> {
        let counts = disk.counts();
        Arc::new(Self { disk: disk.clone(), ends: counts.power_cuts + counts.kills })
    }

    pub fn is_off(&self) -> bool {
        let counts = self.disk.counts();
        counts.power_cuts + counts.kills != self.ends
    }
}

impl SimPlatform {
    fn delay(&self, length: JobLength) -> Duration {
        let mut random = self.random.lock();
        Duration::from_millis(match (length, random.u8(..)) {
            (JobLength::Long | JobLength::ForClient, 0) => random.u64(..150),
            (JobLength::Short, 16..) => 0,
            _ => random.u64(..3),
        })
    }
}

async fn pass(delay: Duration) {
    if !delay.is_zero() {
        tokio::time::sleep(delay).await;
    }
}

impl Platform for SimPlatform {
    fn run(&self, length: JobLength, job: Job) -> BoxFuture<'static, ()> {
        let (before, after) = (self.delay(length), self.delay(length));
        let (mut is_paused, power) = (self.is_paused.clone(), self.power.clone());
        let may_sync = matches!(length, JobLength::Long | JobLength::ForClient);
        let mut hangs = may_sync.then(|| self.is_disk_hanging.clone());
        let limit = matches!(length, JobLength::ForClient).then(|| Arc::clone(&self.client_jobs));
        // As on a thread, the job runs even if its caller has gone.
        let task = tokio::spawn(async move {
            let _turn = match limit {
                Some(limit) => Some(limit.acquire_owned().await),
                None => None,
            };
            pass(before).await;
            _ = is_paused.wait_for(|it| !it).await;
            if let Some(hangs) = &mut hangs {
                _ = hangs.wait_for(|it| !it).await;
            }
            job();
            if power.is_off() {
                std::future::pending::<()>().await;
            }
            pass(after).await;
        });
        Box::pin(async { _ = task.await })
    }

    fn connect(&self, address: &str) -> BoxFuture<'static, io::Result<Box<dyn Stream>>> {
        let address = address.to_string();
        Box::pin(async { Ok(Box::new(TcpStream::connect(address).await?) as Box<dyn Stream>) })
    }

    fn accept(&self) -> BoxFuture<'_, io::Result<Accepted>> {
        Box::pin(async {
            let Some(stream) = self.accepted.lock().await.recv().await else {
                return std::future::pending().await;
            };
            Ok(Box::pin(async { Ok(Box::new(stream) as Box<dyn Stream>) }) as Accepted)
        })
    }

    fn random(&self) -> u64 {
        self.random.lock().u64(..)
    }
}
