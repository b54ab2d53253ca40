//! How a running program exchanges tensors with its copies on other devices.

use std::sync::Arc;

use millstream_compiler::plan::Transfer;
use millstream_graph::Route;

use crate::backend::{Fence, Run};
use crate::{Error, Result};

/// One device's connection to the others, for one run.
///
/// After an error, and once it is dropped, it touches no memory that it was given. Dropping it
/// without `close` tells the others that this device's run has failed.
pub trait Communicator: Send {
    fn rank(&self) -> usize;

    /// Whether addresses are the GPU's. Otherwise they are the host's.
    fn uses_gpu_memory(&self) -> bool;

    /// Starts to send and to receive, without waiting for any peer.
    ///
    /// # Safety
    /// The memory must stay valid until the exchange has finished. Until then nothing may write
    /// what is sent, or use what is received.
    unsafe fn start(&mut self, messages: Messages) -> Result<()>;

    /// Waits for the oldest exchange that is under way.
    fn finish(&mut self) -> Result<()>;

    /// Ends a run that went well.
    fn close(self: Box<Self>);
}

/// One device's part in an exchange. It has at most one message to each peer, and one from it.
pub struct Messages {
    /// Devices with different signatures are not in the same exchange, which is an error.
    pub signature: u64,
    pub sends: Vec<Message>,
    pub receives: Vec<Message>,
    /// On a GPU, the point from which the memory may be used.
    pub after: Option<Arc<dyn Fence>>,
}

#[derive(Clone, Copy, Debug)]
pub struct Message {
    /// A rank, which may be the device's own.
    pub peer: usize,
    pub address: usize,
    pub bytes: usize,
}

impl Run<'_> {
    fn communicate<T>(&self, work: impl FnOnce(&mut dyn Communicator) -> Result<T>) -> Result<T> {
        let alone = || Error::Invalid("a program for several devices was run on one".into());
        work(&mut **self.communicator.ok_or_else(alone)?.lock())
    }

    /// Whether `start_exchange` takes a GPU's addresses.
    pub fn exchanges_gpu_memory(&self) -> bool {
        self.communicate(|communicator| Ok(communicator.uses_gpu_memory())) == Ok(true)
    }

    /// Carries out a `Command::Exchange` whose input and result are at these addresses.
    ///
    /// # Safety
    /// As for [`Communicator::start`].
    pub unsafe fn start_exchange(
        &self,
        transfer: &Transfer,
        [from, to]: [usize; 2],
        after: Option<Arc<dyn Fence>>,
    ) -> Result<()> {
        self.communicate(|communicator| {
            let (rank, ranks) = (communicator.rank(), transfer.exchange.ranks());
            if rank >= ranks {
                return Err(Error::Invalid(format!("rank {rank} is in an exchange among {ranks}")));
            }
            let (sends, receives) = transfer.exchange.routes(rank);
            let bytes = transfer.to.bytes / receives.len();
            let at = |start: usize, routes: Vec<Route>| {
                let message =
                    |(peer, piece)| Message { peer, address: start + piece * bytes, bytes };
                routes.into_iter().map(message).collect()
            };
            let (sends, receives) = (at(from, sends), at(to, receives));
            // SAFETY: the caller's promise.
            unsafe {
                communicator.start(Messages {
                    signature: transfer.signature,
                    sends,
                    receives,
                    after,
                })
            }
        })
    }

    /// Carries out a `Command::Await`.
    pub fn finish_exchange(&self) -> Result<()> {
        self.communicate(|communicator| communicator.finish())
    }

    /// Carries out a whole exchange in host memory, which leaves nothing for its `Await` to do.
    pub fn exchange_on_host(&self, transfer: &Transfer, input: &[u8]) -> Result<Vec<u8>> {
        assert_eq!(input.len(), transfer.from.bytes);
        let mut result = vec![0; transfer.to.bytes];
        let addresses = [input.as_ptr() as usize, result.as_mut_ptr() as usize];
        // SAFETY: both have their span's size, and live until the exchange has finished or failed.
        unsafe { self.start_exchange(transfer, addresses, None) }?;
        self.finish_exchange().map(|()| result)
    }
}

impl Error {
    /// The peer with this rank is in an exchange with another signature.
    pub fn different_collective(peer: usize) -> Self {
        Self::Peer(format!("rank {peer} entered a different collective"))
    }

    pub fn collective_timeout(whom: impl std::fmt::Display, limit: std::time::Duration) -> Self {
        let seconds = limit.as_secs();
        Self::Peer(format!("{whom} did not answer in {seconds} s (MILLSTREAM_COLLECTIVE_TIMEOUT)"))
    }
}
