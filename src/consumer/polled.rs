//! The result of a poll.

use std::iter::Flatten;
use std::slice;

use crate::log::Messages;
use crate::message::MessageRef;

/// The result of a [poll](crate::Consumer::poll): messages from any of the consumer's queues, with
/// each key's in order. Their checksums are verified, and their bytes are not copied.
#[derive(Clone, Debug, Default)]
pub struct Polled {
    pub(super) reads: Vec<Messages>,
    pub(super) caught_up: bool,
}

impl Polled {
    /// The messages. Going through them allocates nothing.
    pub fn iter(&self) -> PolledIter<'_> {
        PolledIter(self.reads.iter().flatten())
    }

    /// How many there are.
    pub fn len(&self) -> usize {
        self.reads.iter().map(Messages::len).sum()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.reads.is_empty()
    }

    /// Whether, with these, the consumer has received all that was committed before the poll in
    /// each of its queues that is not paused.
    pub fn is_caught_up(&self) -> bool {
        self.caught_up
    }
}

/// An iterator over [`Polled`].
#[derive(Clone, Debug)]
pub struct PolledIter<'a>(Flatten<slice::Iter<'a, Messages>>);

impl<'a> Iterator for PolledIter<'a> {
    type Item = MessageRef<'a>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        self.0.next()
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        self.0.size_hint()
    }
}

impl<'a> IntoIterator for &'a Polled {
    type Item = MessageRef<'a>;
    type IntoIter = PolledIter<'a>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}
