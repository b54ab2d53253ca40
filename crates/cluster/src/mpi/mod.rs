//! Exchanges between processes, as MPI's point-to-point messages.
//!
//! A signature goes ahead of each message, so that a peer in another collective is noticed. A process
//! that fails or exits sends a notice to all, so that nobody waits for it.

mod library;

use std::collections::VecDeque;
use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use itertools::Itertools;
use millstream_runtime::exchange::Message;
use millstream_runtime::settings::MAX_DEVICES;
use millstream_runtime::{Error, Result};
use parking_lot::{Condvar, Mutex, MutexGuard};

use self::library::{Functions, Handle, Post, check, output};
use crate::Member;

/// Those below it name a pair of devices. Every MPI has tags up to 32767.
const NOTICE_TAG: c_int = (MAX_DEVICES * MAX_DEVICES) as c_int;
/// Counts are ints.
const PIECE_BYTES: usize = 1 << 30;
/// MPI moves data only inside its calls, so a thread makes one this often while the device computes.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(1);
/// A wait polls for this long, and then naps between polls.
const EAGER_WAIT: (Duration, Duration) = (Duration::from_millis(20), Duration::from_micros(200));
/// What a process sent before it exited has this long to arrive.
const LAST_MESSAGES: Duration = Duration::from_secs(1);

static MPI: OnceLock<Mpi> = OnceLock::new();

pub struct Mpi {
    functions: Functions,
    communicator: Handle,
    /// MPI's rank of each process.
    ranks: Vec<c_int>,
    process: usize,
    /// A forked child must not end its parent's session.
    process_id: u32,
    /// Held during every call.
    state: Mutex<State>,
    has_work: Condvar,
}

#[derive(Default)]
struct State {
    under_way: usize,
    /// After a failure, MPI is never asked to move data: it might write to memory that has been reused.
    has_failed: bool,
    has_left: bool,
    /// The standing request for a notice, and where that lands: a process, and whether it failed.
    listening: Handle,
    notice: Box<[usize; 2]>,
    failed_peer: Option<usize>,
    exited_peers: Vec<usize>,
}

pub fn check_available() -> Result<()> {
    library::load().map(drop)
}

impl Mpi {
    /// Every process calls this once. `gather` returns each one's value.
    pub fn start(gather: impl FnOnce(c_int) -> Result<Vec<c_int>>) -> Result<&'static Self> {
        const THREAD_SERIALIZED: c_int = 2;
        const THREAD_MULTIPLE: c_int = 3;
        let f = library::load()?;
        // SAFETY: these calls are as the standard describes them, and in an order that it allows.
        let (communicator, own) = unsafe {
            let is_shared = output("start", |out| (f.initialized)(out))? != 0;
            if !is_shared {
                output("start", |out| {
                    (f.init_thread)(null_mut(), null_mut(), THREAD_MULTIPLE, out)
                })?;
                libc::atexit(finalize);
            }
            // Our lock does not cover the calls of a program that uses MPI itself.
            let needed = if is_shared { THREAD_MULTIPLE } else { THREAD_SERIALIZED };
            if output("start", |out| (f.query_thread)(out))? < needed {
                return Err(Error::Unavailable("MPI was started without THREAD_MULTIPLE".into()));
            }
            let communicator = output("connect", |out| (f.comm_dup)(f.world, out))?;
            check((f.comm_set_errhandler)(communicator, f.errors_return), "connect")?;
            (communicator, output("connect", |out| (f.comm_rank)(communicator, out))?)
        };
        let ranks = gather(own)?;
        let process =
            ranks.iter().position(|&rank| rank == own).filter(|_| ranks.iter().all_unique());
        let apart = || Error::Unavailable("the processes were not started by one mpirun".into());
        let process = process.ok_or_else(apart)?;
        let mpi = MPI.get_or_init(|| Self {
            functions: f,
            communicator,
            ranks,
            process,
            process_id: std::process::id(),
            state: Mutex::default(),
            has_work: Condvar::new(),
        });
        mpi.listen(&mut mpi.state.lock())?;
        let thread =
            std::thread::Builder::new().name("mill-mpi".into()).spawn(|| mpi.keep_moving());
        thread
            .map(|_| mpi)
            .map_err(|error| Error::Device(format!("cannot start a thread: {error}")))
    }

    /// # Safety
    /// The memory must stay valid until the request completes, or MPI is no longer called.
    unsafe fn post(
        &self,
        call: Post,
        address: usize,
        bytes: usize,
        rank: c_int,
        tag: c_int,
    ) -> Result<Handle> {
        let (byte, communicator) = (self.functions.byte, self.communicator);
        // SAFETY: the caller's promise.
        output("start a message", |out| unsafe {
            call(address as _, bytes as c_int, byte, rank, tag, communicator, out)
        })
    }

    fn is_done(&self, request: &mut Handle) -> Result<bool> {
        // SAFETY: the request came from `post`, and the status has room.
        let test = |out| unsafe { (self.functions.test)(request, out, &mut [0; 8]) };
        output("deliver a message", test).map(|done| done != 0)
    }

    fn listen(&self, state: &mut State) -> Result<()> {
        let (f, address) = (&self.functions, state.notice.as_mut_ptr() as usize);
        // SAFETY: the box lives as long as the process.
        state.listening = unsafe {
            self.post(f.receive, address, size_of::<[usize; 2]>(), f.any_source, NOTICE_TAG)
        }?;
        Ok(())
    }

    /// Reads the notices that have come, which also lets MPI move data.
    fn poll(&self, state: &mut State) -> Result<()> {
        if state.has_failed || state.has_left {
            return Err(Error::Peer(
                "this process stopped taking part after an earlier error".into(),
            ));
        }
        while self.is_done(&mut state.listening)? {
            match *state.notice {
                [process, 0] => state.exited_peers.push(process),
                [process, _] => state.failed_peer = Some(process),
            }
            self.listen(state)?;
        }
        Ok(())
    }

    fn keep_moving(&self) {
        let mut state = self.state.lock();
        loop {
            self.has_work.wait_while(&mut state, |state| state.under_way == 0);
            MutexGuard::unlocked(&mut state, || std::thread::sleep(PROGRESS_INTERVAL));
            if state.under_way > 0 && self.poll(&mut state).is_err() {
                return;
            }
        }
    }

    /// The program may use MPI too, and end it. Most calls then abort the process.
    fn has_ended(&self) -> bool {
        // SAFETY: the standard allows this call at any time.
        output("end", |out| unsafe { (self.functions.finalized)(out) }) != Ok(0)
    }

    fn notify(&self, state: &mut State, has_failed: bool) {
        if state.has_failed || state.has_left || std::process::id() != self.process_id {
            return;
        }
        if self.has_ended() {
            state.has_left = true;
            return;
        }
        let notice: &[usize; 2] = Box::leak([self.process, has_failed.into()].into());
        let (address, bytes) = (notice.as_ptr() as usize, size_of_val(notice));
        let peers = self.ranks.iter().filter(|&&rank| rank != self.ranks[self.process]);
        // SAFETY: the notice is never freed.
        let send =
            |&rank| unsafe { self.post(self.functions.send, address, bytes, rank, NOTICE_TAG) };
        // A peer that cannot be told is left to its time limit.
        let (mut requests, start) = (peers.flat_map(send).collect_vec(), Instant::now());
        while !requests.is_empty() && start.elapsed() < LAST_MESSAGES {
            requests.retain_mut(|request| self.is_done(request) == Ok(false));
        }
        // MPI must end with no request pending, and it may be the program that ends it.
        if !has_failed {
            // SAFETY: the request came from `post`.
            unsafe { (self.functions.cancel)(&mut state.listening) };
            let _ = self.is_done(&mut state.listening);
        }
        (state.has_failed, state.has_left) = (has_failed, !has_failed);
    }

    pub fn fail(&self) {
        self.notify(&mut self.state.lock(), true);
    }

    pub fn leave(&self) {
        self.notify(&mut self.state.lock(), false);
    }

    /// `members` are by rank.
    ///
    /// # Safety
    /// The memory must stay valid until the requests have been waited for, or `fail` is called.
    pub unsafe fn start_exchange(
        &'static self,
        members: &[Member],
        rank: usize,
        signature: u64,
        sends: &[Message],
        receives: &[Message],
    ) -> Result<Requests> {
        let signatures = vec![signature; 1 + receives.len()].into();
        let mut requests = Requests { mpi: self, signatures, pending: VecDeque::new() };
        let mut state = self.state.lock();
        state.under_way += 1;
        self.has_work.notify_one();
        self.poll(&mut state)?;
        let messages = receives.iter().zip(1..).chain(sends.iter().map(|send| (send, 0)));
        for (message, slot) in messages {
            let (own, peer) = (&members[rank], &members[message.peer]);
            let (call, from, to) = match slot {
                0 => (self.functions.send, own, peer),
                _ => (self.functions.receive, peer, own),
            };
            let tag = (from.index * MAX_DEVICES + to.index) as c_int;
            let header = (&raw mut requests.signatures[slot] as usize, size_of::<u64>());
            let pieces = (0..message.bytes).step_by(PIECE_BYTES);
            let pieces =
                pieces.map(|at| (message.address + at, PIECE_BYTES.min(message.bytes - at)));
            for (address, bytes) in [header].into_iter().chain(pieces) {
                // SAFETY: the caller's promise, and unfinished requests never free their signatures.
                let handle =
                    unsafe { self.post(call, address, bytes, self.ranks[peer.process], tag) }?;
                requests.pending.push_back(Request {
                    handle,
                    peer: message.peer,
                    process: peer.process,
                    slot,
                });
            }
        }
        Ok(requests)
    }
}

/// Waits for the other processes, as MPI demands, unless this one has failed: then the launcher
/// sees that it left without a word, and ends them.
extern "C" fn finalize() {
    let Some(mpi) = MPI.get().filter(|mpi| mpi.process_id == std::process::id()) else { return };
    mpi.leave();
    let state = mpi.state.lock();
    if !state.has_failed && !mpi.has_ended() {
        // SAFETY: the lock keeps other threads out, and they make no call once the process has left.
        unsafe { (mpi.functions.finalize)() };
    }
}

/// One device's messages in one exchange.
pub struct Requests {
    mpi: &'static Mpi,
    /// The device's own, and then that of each sender.
    signatures: Box<[u64]>,
    /// Each message's signature comes before its pieces.
    pending: VecDeque<Request>,
}

struct Request {
    handle: Handle,
    peer: usize,
    process: usize,
    /// A position in `signatures`.
    slot: usize,
}

impl Requests {
    pub fn wait(&mut self, limit: Duration) -> Result<()> {
        let (start, mut exit_seen) = (Instant::now(), None);
        let mut state = self.mpi.state.lock();
        loop {
            self.mpi.poll(&mut state)?;
            if let Some(mut request) = self.pending.pop_front() {
                if self.mpi.is_done(&mut request.handle)? {
                    if self.signatures[request.slot] != self.signatures[0] {
                        return Err(Error::different_collective(request.peer));
                    }
                    continue;
                }
                self.pending.push_front(request);
            }
            // A process that has failed may have reused what it was sending.
            if let Some(process) = state.failed_peer {
                return Err(Error::Peer(format!("process {process} failed")));
            }
            let Some(&Request { process, .. }) = self.pending.front() else {
                state.under_way -= 1;
                return Ok(());
            };
            if state.exited_peers.contains(&process)
                && exit_seen.get_or_insert_with(Instant::now).elapsed() > LAST_MESSAGES
            {
                return Err(Error::Peer(format!("process {process} exited without entering it")));
            }
            match start.elapsed() {
                waited if waited < EAGER_WAIT.0 => {
                    MutexGuard::unlocked(&mut state, std::thread::yield_now)
                }
                waited if waited < limit => {
                    MutexGuard::unlocked(&mut state, || std::thread::sleep(EAGER_WAIT.1))
                }
                _ => {
                    return Err(Error::collective_timeout(
                        format_args!("process {process}"),
                        limit,
                    ));
                }
            }
        }
    }
}

impl Drop for Requests {
    fn drop(&mut self) {
        if self.pending.is_empty() {
            return;
        }
        std::mem::forget(std::mem::take(&mut self.signatures));
        // The program's own calls of MPI would go on filling memory that is about to be reused.
        let _state = self.mpi.state.lock();
        if std::process::id() == self.mpi.process_id && !self.mpi.has_ended() {
            for request in self.pending.iter_mut().filter(|request| request.slot != 0) {
                // SAFETY: it came from `post`, and no test has ended it.
                unsafe { (self.mpi.functions.cancel)(&mut request.handle) };
            }
        }
    }
}
