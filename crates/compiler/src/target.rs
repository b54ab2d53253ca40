//! What the compiler knows about a device: plain data, so any target compiles on any machine.

use std::fmt::Debug;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use millstream_graph::{Op, TensorType};

#[derive(Clone, Debug)]
pub struct Target {
    pub machine: Machine,
    /// Without any, every op becomes generated code.
    pub libraries: Option<Arc<dyn Libraries>>,
}

impl Target {
    /// Whether this op stays whole, for a library.
    pub fn has_routine(&self, op: &Op, inputs: &[&TensorType]) -> bool {
        self.libraries.as_ref().is_some_and(|all| all.scratch_bytes(op, inputs).is_some())
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Machine {
    Cpu(Cpu),
    Gpu(Gpu),
}

impl Machine {
    pub fn watchdog_trips(&self) -> Option<u64> {
        match self {
            Machine::Cpu(_) => None,
            Machine::Gpu(gpu) => gpu.watchdog_trips,
        }
    }

    /// The most buffers that one kernel can take.
    pub fn max_buffers(&self) -> usize {
        match self {
            Machine::Cpu(_) => usize::MAX,
            Machine::Gpu(gpu) => gpu.max_buffers,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Cpu {
    pub vector_bytes: usize,
    pub vector_registers: usize,
    /// Whether loads and stores under a mask cost about as much as plain ones.
    pub cheap_masks: bool,
    pub byte_products: ByteProducts,
    /// It decides how work is cut into tasks, but never the order of a sum.
    pub threads: usize,
    /// The data caches of one core.
    pub l1_bytes: usize,
    pub l2_bytes: usize,
    pub figures: CpuFigures,
}

/// What the estimates of a nest's time take a core to be like.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CpuFigures {
    /// The multiply-adds, and the loads, that it starts in a cycle.
    pub issue: f64,
    /// From the start of a multiply-add to its result.
    pub latency_cycles: f64,
    /// The rows whose addresses can each have a register.
    pub row_pointers: i64,

    /// Addresses this far apart share a set of the first-level cache, which holds this many lines.
    pub l1_way_bytes: i64,
    pub l1_ways: i64,
    /// What the second-level cache delivers without holding up the arithmetic.
    pub l2_vectors_per_cycle: f64,
    /// About the size of the last-level cache.
    pub cached_bytes: usize,
    /// What it moves to or from beyond its own caches, and the share of that time that arithmetic
    /// does not hide.
    pub far_bytes_per_cycle: f64,
    pub exposed_share: f64,

    /// What the prefetcher takes to catch on to a new row.
    pub row_start_cycles: f64,
    /// From this many bytes between accesses on, it no longer follows them. Each pair below is for
    /// strides under that, and for the rest.
    pub unprefetched_stride: i64,
    /// Between the arrivals of two lines from the second-level cache.
    pub line_arrival_cycles: [f64; 2],
    /// What a product's step in depth loses for a line of which it uses nothing.
    pub unused_line_cycles: [f64; 2],
    /// What a vector costs for being read at a stride.
    pub strided_vector_cycles: [f64; 2],

    /// To copy a vector as it is, into a packed panel, and through a transposition.
    pub copy_cycles: f64,
    pub pack_cycles: f64,
    pub transpose_cycles: f64,
    /// To load or store one element that is not beside the last.
    pub scattered_cycles: f64,
    /// To add up a vector's lanes and store the sum.
    pub lane_sum_cycles: f64,

    /// To start a launch on several threads, and to claim one of its tasks.
    pub launch_cycles: f64,
    pub claim_cycles: f64,
    /// A task of this length hides both.
    pub ample_task_cycles: f64,
}

impl CpuFigures {
    /// Fitted on a Zen 3.
    pub const TYPICAL: Self = Self {
        issue: 2.0,
        latency_cycles: 4.0,
        row_pointers: 8,
        l1_way_bytes: 4096,
        l1_ways: 8,
        l2_vectors_per_cycle: 0.42,
        cached_bytes: 32 << 20,
        far_bytes_per_cycle: 16.0,
        exposed_share: 0.25,
        row_start_cycles: 150.0,
        unprefetched_stride: 2048,
        line_arrival_cycles: [5.7, 7.3],
        unused_line_cycles: [0.8, 5.0],
        strided_vector_cycles: [0.25, 0.8],
        copy_cycles: 2.0,
        pack_cycles: 3.0,
        transpose_cycles: 6.0,
        scattered_cycles: 2.0,
        lane_sum_cycles: 5.0,
        launch_cycles: 4_000.0,
        claim_cycles: 300.0,
        ample_task_cycles: 20_000.0,
    };

    /// To move bytes to or from beyond a core's own caches.
    pub(crate) fn far_cycles(&self, bytes: i64) -> f64 {
        bytes as f64 / self.far_bytes_per_cycle
    }

    /// The one of a pair of figures that holds for this many bytes between accesses.
    pub(crate) fn at_stride(&self, pair: [f64; 2], bytes: i64) -> f64 {
        pair[usize::from(bytes >= self.unprefetched_stride)]
    }
}

impl Eq for CpuFigures {}

/// By their text, since floats have no hash.
impl Hash for CpuFigures {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        format!("{self:?}").hash(hasher);
    }
}

/// The bytes whose products a CPU sums four to a lane. Any can sum 16-bit integers' two to a lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ByteProducts {
    None,
    /// Unsigned with signed, as x86's VNNI has.
    Mixed,
    /// Both signed or both unsigned, as Arm's dot instructions have.
    Alike,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Gpu {
    pub multiprocessors: usize,
    /// The threads of a subgroup, if the device has subgroups of a fixed size.
    pub subgroup: Option<usize>,
    pub max_threads: usize,
    pub shared_bytes: usize,
    /// The most buffers that one kernel can take.
    pub max_buffers: usize,
    pub tensor_cores: Option<TensorCores>,
    /// Where a watchdog ends long kernels, the most trips of a program's loop in one launch.
    pub watchdog_trips: Option<u64>,
    /// Whether a barrier may be in a loop or a branch that data in memory decides.
    pub data_dependent_barriers: bool,
    /// Whether atomics take 64-bit integers too.
    pub wide_atomics: bool,
    pub matrices: Option<Matrices>,
    /// Whether its approximate instructions, such as `FastExp2`, are known to be good enough.
    pub fast_functions: bool,
    /// Where memory comes in allocations of a limited size, that size. No buffer in the arena then
    /// crosses a multiple of it, unless it starts at one.
    pub allocation_bytes: Option<usize>,
    pub figures: Figures,
}

/// What the estimates of a product's time take a multiprocessor to be like.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Figures {
    pub registers: usize,
    /// What it can fetch from the second-level cache, and its share of memory's bandwidth.
    pub cache_bytes_per_cycle: usize,
    pub memory_bytes_per_cycle: usize,
    /// From asking for a tile until it is there.
    pub fetch_cycles: usize,
    /// What one more launch adds.
    pub launch_cycles: usize,
}

impl Figures {
    /// Fitted on an H100, through CUDA.
    pub const CUDA: Self = Self {
        registers: 1 << 16,
        cache_bytes_per_cycle: 41,
        memory_bytes_per_cycle: 13,
        fetch_cycles: 900,
        launch_cycles: 3500,
    };
    /// For the portable interfaces, whose launches cost more.
    pub const PORTABLE: Self =
        Self { cache_bytes_per_cycle: 35, fetch_cycles: 700, launch_cycles: 6000, ..Self::CUDA };
}

/// Cooperative matrices that multiply `F16`s and sum in `F32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Matrices {
    /// Their rows, and their columns.
    pub size: usize,
    /// The most threads that hold one. Where subgroups are smaller, several do the same work.
    pub threads: usize,
    /// Whether they multiply `Bf16`s too.
    pub bfloat16: bool,
}

/// Which of the kernel IR's `TensorOp`s a GPU has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum TensorCores {
    /// Asynchronous copies, and products of fragments.
    Synchronous,
    /// Asynchronous products of tiles as well.
    Asynchronous,
}

/// The ops that a back end would rather hand to a library.
pub trait Libraries: Debug + Send + Sync {
    /// The scratch memory that the library needs for this op, or `None` to have it generated.
    fn scratch_bytes(&self, op: &Op, inputs: &[&TensorType]) -> Option<usize>;

    /// The most memory that the library keeps for this op while a plan with it is loaded.
    fn table_bytes(&self, op: &Op, inputs: &[&TensorType]) -> usize;

    /// Whether it has this op, or one that the op comes down to, and goes before a GPU's own routine.
    fn is_preferred(&self, _op: &Op, _inputs: &[&TensorType]) -> bool {
        false
    }

    /// Whether generated code wins after all, if it saves a pass over the op's result.
    fn loses_to_fusion(&self, _op: &Op, _inputs: &[&TensorType]) -> bool {
        false
    }
}
