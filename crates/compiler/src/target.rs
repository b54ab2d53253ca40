//! What the compiler knows about a device: plain data, so any target compiles on any machine.

use std::fmt::Debug;
use std::sync::Arc;

use millstream_graph::{Op, TensorType};

use crate::composites::{MAX_AXIS, SHORT_ROW, is_key_sort};

#[derive(Clone, Debug)]
pub struct Target {
    pub machine: Machine,
    /// Without any, every op becomes generated code.
    pub libraries: Option<Arc<dyn Libraries>>,
}

impl Target {
    /// Whether this op stays whole, for a library or for kernels that are not made from nests.
    pub fn has_routine(&self, op: &Op, inputs: &[&TensorType]) -> bool {
        self.radix_sorter(op, inputs).is_some()
            || self.libraries.as_ref().is_some_and(|all| all.scratch_bytes(op, inputs).is_some())
    }

    /// The GPU, if it runs this op as a radix sort.
    pub fn radix_sorter(&self, op: &Op, inputs: &[&TensorType]) -> Option<&Gpu> {
        let Machine::Gpu(gpu) = &self.machine else { return None };
        // In shorter rows, comparing every pair is quicker, and fuses with its neighbours.
        let suits = |length| (SHORT_ROW + 1..=MAX_AXIS).contains(length);
        (is_key_sort(op, inputs) && inputs[0].shape.last().is_some_and(suits)).then_some(gpu)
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

    /// Whether generated code wins after all, if it saves a pass over the op's result.
    fn loses_to_fusion(&self, _op: &Op, _inputs: &[&TensorType]) -> bool {
        false
    }
}
