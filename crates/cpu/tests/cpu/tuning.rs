//! The tuner: what it leaves alone on the CPU, and what it decides on a device whose times are made up.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use millstream_compiler::plan::Command;
use millstream_compiler::{Options, Plan, Target, compile};
use millstream_cpu::Isa;
use millstream_graph::Program;
use millstream_kernel::Kernel;
use millstream_runtime::backend::{Backend, Fence, Listing, LoadedPlan, Memory, Queue, Run};
use millstream_runtime::cache::Key;
use millstream_runtime::inspect::Report;
use millstream_runtime::settings::TuningMode;
use millstream_runtime::{Buffer, Device, DeviceInfo, Executable, Result, Settings};

use crate::plans::upload;

const SIDE: usize = 128;

fn product() -> Program {
    let text = format!(
        "mill 1 program \"product\" {{ %a = parameter f32[{SIDE},{SIDE}]  %b = parameter f32[{SIDE},{SIDE}]
         %c = dot(%a, %b) with={{ lhs_contract=[1] rhs_contract=[0] dtype=f32 }}  return(%c) }}"
    );
    text.parse().unwrap()
}

fn operands(device: &Device) -> Vec<Buffer> {
    let mut rng = fastrand::Rng::with_seed(0);
    let numbers: Vec<f32> = (0..SIDE * SIDE).map(|_| rng.f32() - 0.5).collect();
    vec![upload(device, &numbers); 2]
}

fn eager(cache: Option<&Path>) -> Settings {
    let cache = cache.map(Into::into);
    Settings { tuning: TuningMode::Eager, threads: 2, cache, ..Settings::default() }
}

/// Calls `run` until no program is being tuned, and says how often.
fn until_tuned(device: &Device, mut run: impl FnMut()) -> u64 {
    assert_eq!(device.stats().tuning, 1);
    (0..).take_while(|_| device.stats().tuning > 0).inspect(|_| run()).count() as u64
}

#[test]
fn tuning_shows_in_no_result_and_no_count() {
    let device = millstream_cpu::open(&eager(None)).unwrap();
    let (executable, operands) =
        (Executable::compile(&device, &product()).unwrap(), operands(&device));
    let run = || executable.run(operands.clone()).unwrap().results[0].to_vec().unwrap();
    let (before, first) = (operands[0].to_vec().unwrap(), run());
    let runs = until_tuned(&device, || assert!(run() == first));
    assert!(run() == first && operands[0].to_vec().unwrap() == before);
    assert_eq!((device.stats().compiles, device.stats().executions), (1, runs + 2));
}

#[test]
fn a_device_that_is_nearly_full_lends_the_tuner_nothing() {
    let needed = 2 * 4 * SIDE * SIDE;
    let device =
        millstream_cpu::open(&Settings { memory: Some(4 * needed), ..eager(None) }).unwrap();
    let (executable, operands) =
        (Executable::compile(&device, &product()).unwrap(), operands(&device));
    let run = || executable.run(operands.clone()).unwrap().done.wait().unwrap();
    run();
    let peak = device.stats().peak_bytes;
    until_tuned(&device, run);
    assert_eq!(device.stats().peak_bytes, peak);
}

#[test]
fn an_executable_may_be_dropped_while_it_is_tuned() {
    let device = millstream_cpu::open(&eager(None)).unwrap();
    let (executable, operands) =
        (Executable::compile(&device, &product()).unwrap(), operands(&device));
    (0..5).for_each(|_| executable.run(operands.clone()).unwrap().done.wait().unwrap());
    drop((executable, operands));
    device.synchronize().unwrap();
    // The step that was under way ends, or the next program would never get its turn.
    let (executable, operands) =
        (Executable::compile(&device, &product()).unwrap(), self::operands(&device));
    until_tuned(&device, || executable.run(operands.clone()).unwrap().done.wait().unwrap());
    drop((executable, operands));
    device.trim();
    assert_eq!(device.stats().bytes_in_use, 0);
}

/// A device that computes nothing. A plan is slow or takes no time, by whether it has the schedule
/// that the estimates give.
struct Pretender {
    info: DeviceInfo,
    target: Target,
    estimated: Key,
    /// Whether the other schedules are faster in a whole program too, and not only in a trial.
    wins_as_a_whole: bool,
    counts: Arc<Counts>,
}

#[derive(Default)]
struct Counts {
    trials: AtomicU64,
    /// The runs of a whole program that had another schedule than the estimates give.
    tuned_runs: AtomicU64,
}

struct Nothing;

struct Pretence {
    is_trial: bool,
    is_tuned: bool,
    is_slow: bool,
    counts: Arc<Counts>,
}

fn launches(plan: &Plan) -> Key {
    let all = plan.commands.iter().flat_map(|it| it.blocks().into_iter().flatten().chain([it]));
    let launches = all.filter_map(|command| match command {
        Command::Launch(it) => Some((&plan.kernels[it.kernel], it.groups)),
        _ => None,
    });
    Key::of(launches.collect::<Vec<_>>())
}

fn pretend(settings: &Settings, wins_as_a_whole: bool) -> (Device, Arc<Counts>) {
    let (target, counts) = (millstream_cpu::target(Isa::Avx2.typical()), Arc::<Counts>::default());
    let estimated = launches(&compile(&product(), &target, &Options::default()).unwrap());
    let info = millstream_cpu::list(settings).unwrap().remove(0);
    let backend = Pretender { info, target, estimated, wins_as_a_whole, counts: counts.clone() };
    (Device::new(backend, settings).unwrap(), counts)
}

// SAFETY: it touches no memory.
unsafe impl Backend for Pretender {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn target(&self) -> &Target {
        &self.target
    }

    fn allocate(&self, _: usize) -> Result<Option<Box<dyn Memory>>> {
        Ok(Some(Box::new(Nothing)))
    }

    fn write(&self, _: &dyn Memory, _: &[u8]) -> Result<()> {
        Ok(())
    }

    fn read(&self, _: &dyn Memory, _: usize, _: &mut [u8]) -> Result<()> {
        Ok(())
    }

    fn load(&self, plan: &Plan) -> Result<Box<dyn LoadedPlan>> {
        let (is_trial, is_tuned) = (plan.parameters.is_empty(), launches(plan) != self.estimated);
        let is_slow = is_tuned != (is_trial || self.wins_as_a_whole);
        Ok(Box::new(Pretence { is_trial, is_tuned, is_slow, counts: self.counts.clone() }))
    }

    fn new_queue(&self) -> Result<Box<dyn Queue>> {
        Ok(Box::new(Nothing))
    }

    fn listings(&self, _: &Kernel) -> Result<Vec<Listing>> {
        Ok(Vec::new())
    }
}

impl Memory for Nothing {}

impl LoadedPlan for Pretence {
    fn returns_quickly(&self) -> bool {
        true
    }
}

impl Queue for Nothing {
    fn copy(&mut self, _: &dyn Memory, _: &dyn Memory, _: usize) -> Result<()> {
        Ok(())
    }

    fn run(&mut self, plan: &dyn LoadedPlan, _: Run<'_>) -> Result<()> {
        let Pretence { is_trial, is_tuned, is_slow, counts } = plan.downcast();
        counts.trials.fetch_add((*is_trial).into(), SeqCst);
        counts.tuned_runs.fetch_add((*is_tuned && !is_trial).into(), SeqCst);
        if *is_slow {
            std::thread::sleep(Duration::from_millis(10));
        }
        Ok(())
    }

    fn fence(&mut self) -> Result<Option<Arc<dyn Fence>>> {
        Ok(None)
    }
}

/// Tunes the product if that is still to be done, and says whether its next run has another schedule.
fn ends_up_tuned((device, counts): &(Device, Arc<Counts>)) -> bool {
    let (executable, operands) =
        (Executable::compile(device, &product()).unwrap(), operands(device));
    let run = || executable.run(operands.clone()).unwrap().done.wait().unwrap();
    while device.stats().tuning > 0 {
        run();
    }
    let before = counts.tuned_runs.load(SeqCst);
    run();
    let is_tuned = counts.tuned_runs.load(SeqCst) > before;
    assert_eq!(device.stats().tuned, u64::from(is_tuned));
    is_tuned
}

#[test]
fn a_plan_stays_only_if_it_wins_as_a_whole_and_the_cache_remembers_which() {
    for wins in [true, false] {
        let folder = tempfile::tempdir().unwrap();
        let settings = eager(Some(folder.path()));
        let [first, later] = [(); 2].map(|()| pretend(&settings, wins));
        assert_eq!([ends_up_tuned(&first), ends_up_tuned(&later)], [wins; 2]);
        assert!(first.1.trials.load(SeqCst) > 0 && first.1.tuned_runs.load(SeqCst) > 0);
        assert_eq!(later.1.trials.load(SeqCst), 0);
        assert!(!ends_up_tuned(&pretend(&Settings { tuning: TuningMode::Off, ..settings }, wins)));

        let (device, program) = (&later.0, product());
        let tune = device.tuned_schedules(&program, Options::default());
        let options = Options { tune: Some(&tune), ..Options::default() };
        let (_, report) = Report::compile(&program, device.target(), "", options).unwrap();
        assert_eq!(report.to_string().contains(", tuned"), wins, "{report}");
    }
}
