//! One thread for slow system calls whose result nobody needs: freeing a removed file's blocks,
//! and faulting pages in ahead of a writer.

use crossbeam_channel::{Receiver, Sender, bounded};

use crate::sync::Mutex;

const MAX_WAITING: usize = 256;
/// The limit for calls that hold a descriptor, and a removed file's space.
const MAX_WAITING_WITH_FILES: usize = 16;

type IoCall = Box<dyn FnOnce() + Send>;

/// It has a channel only while its thread runs.
#[derive(Default)]
pub(crate) struct IoWorker(Mutex<Option<(Sender<IoCall>, Receiver<IoCall>)>>);

impl IoWorker {
    /// Opens the channel, and returns the body of the thread, which runs until [`Self::stop`].
    pub(crate) fn start(&self) -> impl FnOnce() + use<> {
        let (_, calls) = self.0.lock().insert(bounded(MAX_WAITING)).clone();
        move || calls.iter().for_each(|call| call())
    }

    /// Has `call` run soon, or drops it at once if there is no thread or the channel is full.
    pub(crate) fn offer(&self, call: impl FnOnce() + Send + 'static) {
        let waiting = self.0.lock().as_ref().map(|(sender, _)| sender.len());
        if waiting < Some(MAX_WAITING_WITH_FILES) {
            self.offer_light(call);
        }
    }

    /// [`Self::offer`] for a call that holds no file while it waits.
    pub(crate) fn offer_light(&self, call: impl FnOnce() + Send + 'static) {
        let channel = self.0.lock().clone();
        channel.inspect(|(sender, _)| _ = sender.try_send(Box::new(call)));
    }

    /// Drops the calls that wait, which at once frees the removed files that they hold.
    pub(crate) fn cancel(&self) {
        let channel = self.0.lock().clone();
        channel.inspect(|(_, calls)| calls.try_iter().for_each(drop));
    }

    pub(crate) fn stop(&self) {
        self.cancel();
        *self.0.lock() = None;
    }
}
