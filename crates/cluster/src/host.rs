//! Exchanges in host memory: through the room within a process, and by MPI between processes.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use millstream_runtime::exchange::{Communicator, Message, Messages};
use millstream_runtime::{Error, Result};

use crate::Member;
use crate::mpi::{Mpi, Requests};
use crate::room::Room;

pub struct HostCommunicator {
    rank: usize,
    /// By rank.
    members: Arc<[Member]>,
    room: Arc<Room>,
    /// Present if some members are in other processes.
    mpi: Option<&'static Mpi>,
    limit: Duration,
    started: u64,
    under_way: VecDeque<UnderWay>,
    has_left: bool,
}

struct UnderWay {
    number: u64,
    signature: u64,
    /// Those within the process.
    sends: Vec<Message>,
    receives: Vec<Message>,
    remote: Option<Requests>,
}

impl HostCommunicator {
    pub fn new(
        rank: usize,
        members: &Arc<[Member]>,
        room: &Arc<Room>,
        mpi: Option<&'static Mpi>,
        limit: Duration,
    ) -> Self {
        let (members, room, under_way) = (members.clone(), room.clone(), VecDeque::new());
        Self { rank, members, room, mpi, limit, started: 0, under_way, has_left: false }
    }

    fn leave(&mut self, went_well: bool) {
        if !std::mem::replace(&mut self.has_left, true) {
            self.room.leave(self.rank, went_well);
            // Peers could otherwise take this device's next run for the rest of this one.
            self.mpi.iter().filter(|_| !went_well).for_each(|mpi| mpi.fail());
            self.under_way.clear();
        }
    }

    fn finish_oldest(&mut self) -> Result<()> {
        let idle = || Error::Internal("no exchange is under way".into());
        let UnderWay { number, signature, sends, receives, remote } =
            self.under_way.front_mut().ok_or_else(idle)?;
        for &message in &*receives {
            // SAFETY: the promise made to `start`.
            unsafe { self.room.receive(self.rank, *signature, message, self.limit) }?;
        }
        remote.as_mut().map_or(Ok(()), |requests| requests.wait(self.limit))?;
        for message in &*sends {
            self.room.await_copied(self.rank, *number, message.peer, self.limit)?;
        }
        self.under_way.pop_front();
        Ok(())
    }
}

impl Communicator for HostCommunicator {
    fn rank(&self) -> usize {
        self.rank
    }

    fn uses_gpu_memory(&self) -> bool {
        false
    }

    unsafe fn start(&mut self, messages: Messages) -> Result<()> {
        let Messages { signature, sends, receives, .. } = messages;
        let is_near =
            |it: &Message| self.members[it.peer].process == self.members[self.rank].process;
        let (sends, far_sends): (Vec<_>, Vec<_>) = sends.into_iter().partition(is_near);
        let (receives, far_receives): (Vec<_>, Vec<_>) = receives.into_iter().partition(is_near);
        self.started += 1;
        // SAFETY: the caller's promise. Failing takes the posts back, and stops all calls to MPI.
        let remote = unsafe {
            self.room.post(self.rank, self.started, signature, &sends);
            let start = |mpi: &'static Mpi| {
                mpi.start_exchange(&self.members, self.rank, signature, &far_sends, &far_receives)
            };
            self.mpi.map(start).transpose()
        };
        let remote = remote.inspect_err(|_| self.leave(false))?;
        self.under_way.push_back(UnderWay {
            number: self.started,
            signature,
            sends,
            receives,
            remote,
        });
        Ok(())
    }

    fn finish(&mut self) -> Result<()> {
        self.finish_oldest().inspect_err(|_| self.leave(false))
    }

    fn close(mut self: Box<Self>) {
        self.leave(true);
    }
}

impl Drop for HostCommunicator {
    fn drop(&mut self) {
        self.leave(false);
    }
}
