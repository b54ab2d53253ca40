//! Where the devices of one process meet during one run. A receiver copies from its sender's memory.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use millstream_runtime::exchange::Message;
use millstream_runtime::{Error, Result};
use parking_lot::{Condvar, Mutex, MutexGuard};
use rustc_hash::FxHashMap;

/// Peers are seldom far behind, and waking a thread takes about this long.
const SPIN: Duration = Duration::from_micros(50);

pub struct Room {
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    /// What has not been copied yet, from one rank to another, oldest first.
    posts: FxHashMap<[usize; 2], VecDeque<Post>>,
    /// For each rank, how many peers are copying from it.
    readers: Vec<usize>,
    /// For each rank whose run has ended, whether it went well.
    ended: Vec<Option<bool>>,
}

#[derive(Clone, Copy)]
struct Post {
    /// The sender's count of its exchanges.
    number: u64,
    signature: u64,
    message: Message,
}

impl Room {
    pub fn new(ranks: usize) -> Self {
        let state = State {
            posts: FxHashMap::default(),
            readers: vec![0; ranks],
            ended: vec![None; ranks],
        };
        Self { state: Mutex::new(state), changed: Condvar::new() }
    }

    /// # Safety
    /// The memory must stay valid and unchanged until `await_copied` or `leave` returns.
    pub unsafe fn post(&self, rank: usize, number: u64, signature: u64, messages: &[Message]) {
        let mut state = self.state.lock();
        for &message in messages {
            let posts = state.posts.entry([rank, message.peer]).or_default();
            posts.push_back(Post { number, signature, message });
        }
        self.changed.notify_all();
    }

    /// # Safety
    /// The memory must be valid, and nothing else may use it.
    pub unsafe fn receive(
        &self,
        rank: usize,
        signature: u64,
        to: Message,
        limit: Duration,
    ) -> Result<()> {
        let pair = [to.peer, rank];
        let (mut state, post) =
            self.wait(to.peer, limit, |state| state.posts.get(&pair)?.front().copied())?;
        if (post.signature, post.message.bytes) != (signature, to.bytes) {
            return Err(Error::different_collective(to.peer));
        }
        state.readers[to.peer] += 1;
        // SAFETY: the caller's promise, and the sender does not leave while it has readers.
        MutexGuard::unlocked(&mut state, || unsafe {
            (to.address as *mut u8).copy_from_nonoverlapping(post.message.address as _, to.bytes);
        });
        state.readers[to.peer] -= 1;
        state.posts.get_mut(&pair).and_then(VecDeque::pop_front);
        self.changed.notify_all();
        Ok(())
    }

    /// Waits until `peer` has copied what `rank` posted under `number`.
    pub fn await_copied(
        &self,
        rank: usize,
        number: u64,
        peer: usize,
        limit: Duration,
    ) -> Result<()> {
        let is_copied = |state: &State| {
            let oldest = state.posts.get(&[rank, peer]).and_then(VecDeque::front);
            oldest.is_none_or(|post| post.number > number).then_some(())
        };
        self.wait(peer, limit, is_copied).map(drop)
    }

    /// Takes back a rank's posts, and tells those who wait for it.
    pub fn leave(&self, rank: usize, went_well: bool) {
        let mut state = self.state.lock();
        state.ended[rank] = Some(went_well);
        state.posts.retain(|&[from, _], _| from != rank);
        self.changed.notify_all();
        self.changed.wait_while(&mut state, |state| state.readers[rank] > 0);
    }

    fn wait<T>(
        &self,
        peer: usize,
        limit: Duration,
        find: impl Fn(&State) -> Option<T>,
    ) -> Result<(MutexGuard<'_, State>, T)> {
        let (start, mut state) = (Instant::now(), self.state.lock());
        loop {
            if let Some(found) = find(&state) {
                return Ok((state, found));
            }
            match (state.ended[peer], start.elapsed()) {
                (Some(true), _) => {
                    return Err(Error::Peer(format!("rank {peer} finished without entering it")));
                }
                (Some(false), _) => return Err(Error::Peer(format!("rank {peer} failed"))),
                (None, waited) if waited < SPIN => {
                    MutexGuard::unlocked(&mut state, std::thread::yield_now)
                }
                (None, waited) if waited < limit => {
                    _ = self.changed.wait_for(&mut state, limit - waited)
                }
                (None, _) => {
                    return Err(Error::collective_timeout(format_args!("rank {peer}"), limit));
                }
            }
        }
    }
}
