//! Makes a program that stays hot faster, by timing the schedules that estimates can only guess at.
//!
//! A program earns a share of the time that it runs for. Whenever that covers the next step of its
//! `search`, a thread takes the step: it times one nest's schedules, or at last compiles the program with
//! the winners. The program's next runs then take turns between the two plans, and the new one stays only
//! if it wins that `duel` too. The disk cache keeps a `record`, which a later compile follows at once.
//!
//! Every schedule that is tried gives the same bits, so no result shows which plan made it. Trials touch
//! only working memory, and the program itself is never run but when its caller asks.
//!
//! It does not tune fusion, the choice of a library, or anything that changes the order of a sum.

mod bench;
mod duel;
mod lookup;
mod record;
mod search;
mod trial;

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use self::bench::Bench;
use self::duel::Duel;
pub(crate) use self::lookup::Lookup;
use self::record::Record;
use self::search::Search;
use crate::backend::{Backend, Queue};
use crate::cache::{DiskCache, Key};
use crate::code::Code;
use crate::fork::Process;
use crate::settings::TuningMode;
use crate::{Device, Error, Result, Settings, Stream, background};

/// A program may spend this share of its time on being tuned.
const SHARE: f64 = 0.03;
/// One that has run fewer times is not hot, however long they took.
const LEAST_RUNS: u32 = 3;
/// How much faster a whole run must be, and how many pairs of runs it has to show that in.
const MARGIN: f64 = 0.01;
const MOST_PAIRS: u32 = 64;
/// The passes recurse over regions, and the back ends over small kernels.
const STACK_BYTES: usize = 16 << 20;

/// What one device's programs share.
pub(crate) struct Tuner {
    mode: TuningMode,
    disk: Option<DiskCache>,
    /// The child of a fork has the locks without the threads, and so tunes nothing.
    process: Process,
    /// One step is taken at a time.
    is_busy: AtomicBool,
    has_compiler: AtomicBool,
    /// When a run last ended. Runs that wait in a queue together do not each earn all that time.
    counted_until: Mutex<Instant>,
    /// The live programs that have no verdict yet, and the programs that got a tuned plan.
    pub undecided: AtomicU64,
    pub tuned: AtomicU64,
}

impl Tuner {
    pub fn new(backend: &dyn Backend, settings: &Settings) -> Arc<Self> {
        let (info, target) = (backend.info(), backend.target());
        let device = (&info.description, &info.details.api, &target.machine);
        let identity = ("tuning", device, settings.libraries, settings.memory);
        Arc::new(Self {
            mode: settings.tuning,
            disk: settings.cache.as_deref().and_then(|folder| DiskCache::open(folder, identity)),
            process: Process::default(),
            is_busy: false.into(),
            has_compiler: false.into(),
            counted_until: Instant::now().into(),
            undecided: 0.into(),
            tuned: 0.into(),
        })
    }
}

/// One program's tuning.
pub(crate) struct Tuning {
    tuner: Arc<Tuner>,
    /// In the end, the code that replaces the program's first, if any does.
    verdict: OnceLock<Option<Arc<Code>>>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    runs: u32,
    ran: Duration,
    spent: Duration,
    /// Unless a thread has it for a step, or it is over.
    search: Option<Box<Search>>,
    confirmation: Option<Box<Confirmation>>,
}

/// The duel of a tuned plan with the first, over the program's own runs.
struct Confirmation {
    code: Arc<Code>,
    key: Key,
    record: Record,
    duel: Duel,
    started: u32,
    finished: u32,
    /// The first time of a pair, with whether it is the tuned plan's.
    unpaired: Option<(bool, Duration)>,
}

/// One run's part in its program's tuning. It must live until the device has finished the run.
#[derive(Default)]
pub(crate) struct Turn {
    /// What runs in place of the program's first code.
    pub code: Option<Arc<Code>>,
    /// Whether it has the queue to itself, and so waits for the device.
    pub is_timed: bool,
    tuning: Option<Arc<Tuning>>,
    start: Option<Instant>,
}

impl Tuning {
    fn new(tuner: &Arc<Tuner>, search: Search) -> Arc<Self> {
        tuner.undecided.fetch_add(1, SeqCst);
        let state = State { search: Some(search.into()), ..State::default() }.into();
        Arc::new(Self { tuner: tuner.clone(), verdict: OnceLock::new(), state })
    }

    /// Is called before each run, and starts a step if one is due.
    pub fn turn(
        self: &Arc<Self>,
        device: &Device,
        stream: &Stream,
        is_profiled: impl FnOnce() -> bool,
    ) -> Turn {
        let mut turn = Turn::default();
        if let Some(code) = self.verdict.get() {
            turn.code.clone_from(code);
            return turn;
        }
        if self.tuner.process.check().is_err() || is_profiled() {
            return turn;
        }
        turn.tuning = Some(self.clone());
        let mut state = self.state.lock();
        if let Some(confirmation) = &mut state.confirmation {
            // Old, new, new, old: neither plan always follows the other.
            confirmation.started += 1;
            turn.code = (confirmation.started % 4 >= 2).then(|| confirmation.code.clone());
            turn.is_timed = true;
        } else if state.is_due(self.tuner.mode) && !self.tuner.is_busy.swap(true, SeqCst) {
            let search = state.search.take().expect("only a search is due");
            drop(state);
            self.start_step(search, device, stream);
        }
        turn
    }

    fn start_step(self: &Arc<Self>, search: Box<Search>, device: &Device, stream: &Stream) {
        // On the caller's thread, since the process might be exiting while another did it.
        if !self.tuner.has_compiler.swap(true, SeqCst) {
            device.backend().load_compiler();
        }
        background::stop_at_exit();
        let (device, stream, tuning) = (device.clone(), stream.clone(), Arc::downgrade(self));
        let builder = std::thread::Builder::new().name("mill-tuner".into()).stack_size(STACK_BYTES);
        if builder.spawn(move || step(search, &mut Bench::new(device, stream, tuning))).is_err() {
            self.decide(None);
            self.tuner.is_busy.store(false, SeqCst);
        }
    }

    fn add_timed_run(&self, is_tuned: bool, time: Duration) {
        let mut state = self.state.lock();
        let Some(has_won) = state.confirmation.as_mut().and_then(|it| it.add(is_tuned, time))
        else {
            return;
        };
        let Confirmation { code, key, record, .. } =
            *state.confirmation.take().expect("it has ended");
        drop(state);
        Record { is_confirmed: Some(has_won), ..record }.write(self.tuner.disk.as_ref(), key);
        self.decide(has_won.then_some(code));
    }

    fn decide(&self, code: Option<Arc<Code>>) {
        self.tuner.tuned.fetch_add(code.is_some().into(), SeqCst);
        self.verdict.get_or_init(|| code);
        self.tuner.undecided.fetch_sub(1, SeqCst);
    }
}

impl Drop for Tuning {
    fn drop(&mut self) {
        self.tuner.undecided.fetch_sub(self.verdict.get().is_none().into(), SeqCst);
    }
}

/// After a failure the program keeps its plan, and a later process tries again.
fn step(mut search: Box<Search>, bench: &mut Bench) {
    let tuner = bench.device.0.tuner.clone();
    let mut code = None;
    let goes_on = Error::catch(|| {
        let goes_on = search.time_next(bench)?;
        if !goes_on {
            code = search.compile(bench)?.map(Arc::new);
            search.record.is_confirmed = code.is_none().then_some(false);
        }
        search.record.write(tuner.disk.as_ref(), search.key);
        Ok(goes_on)
    });
    if let Some(tuning) = bench.tuning.upgrade() {
        let mut state = tuning.state.lock();
        state.spent += bench.cost();
        match (goes_on, code) {
            (Ok(true), _) => state.search = Some(search),
            (_, Some(code)) => state.confirmation = Some(Confirmation::new(code, &search).into()),
            _ => tuning.decide(None),
        }
    }
    tuner.is_busy.store(false, SeqCst);
}

impl State {
    fn is_due(&self, mode: TuningMode) -> bool {
        let can_afford = |search: &Search| {
            self.spent + search.next_cost(self.ran / self.runs) <= self.ran.mul_f64(SHARE)
        };
        let search = self.search.as_deref().filter(|_| self.runs >= LEAST_RUNS);
        search.is_some_and(|search| mode == TuningMode::Eager || can_afford(search))
    }
}

impl Confirmation {
    fn new(code: Arc<Code>, search: &Search) -> Self {
        let (key, record, duel) =
            (search.key, search.record.clone(), Duel::new(MARGIN, MOST_PAIRS));
        Self { code, key, record, duel, started: 0, finished: 0, unpaired: None }
    }

    fn add(&mut self, is_tuned: bool, time: Duration) -> Option<bool> {
        self.finished += 1;
        // The first pair has the new plan's first run, which sets it up.
        if self.finished <= 2 {
            return None;
        }
        match self.unpaired.take() {
            Some((false, old)) if is_tuned => self.duel.add(old, time),
            Some((true, new)) if !is_tuned => self.duel.add(time, new),
            _ => {
                self.unpaired = Some((is_tuned, time));
                None
            }
        }
    }
}

impl Turn {
    /// Has `work` give the run to the queue.
    pub fn run(
        &mut self,
        queue: &mut dyn Queue,
        work: impl FnOnce(&mut dyn Queue, Option<&Code>) -> Result<()>,
    ) -> Result<()> {
        let code = self.code.as_deref();
        match &self.tuning {
            Some(tuning) if self.is_timed => {
                bench::finish(queue)?;
                tuning.add_timed_run(code.is_some(), bench::timed(queue, |it| work(it, code))?);
                Ok(())
            }
            tuning => {
                self.start = tuning.as_ref().map(|_| Instant::now());
                work(queue, code)
            }
        }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let Some((tuning, start)) = self.tuning.as_ref().zip(self.start) else { return };
        let now = Instant::now();
        let counted = std::mem::replace(&mut *tuning.tuner.counted_until.lock(), now);
        let mut state = tuning.state.lock();
        state.ran += now.saturating_duration_since(start.max(counted));
        state.runs = state.runs.saturating_add(1);
    }
}
