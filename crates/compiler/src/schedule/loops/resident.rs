//! Runs many trips of a loop in one kernel, where its work is independent along an axis: an
//! ensemble of small simulations, a fixed-point iteration, a recurrence for each channel.
//!
//! Each thread, or each lane of a CPU's vector, takes one place on the axis through all the trips.
//! What the body reads and writes at fixed offsets stays in registers.

use itertools::Itertools;
use millstream_kernel::index::{Index, Var};
use millstream_kernel::{Builder, Reg, Scalar};

use super::ownership::dealt_to_lanes;
use super::slots::{Slots, Start};
use crate::nest::{BufferId, Nest};
use crate::schedule::{Evaluator, Job, Lanes, Point, Signature};
use crate::target::{Cpu, Machine};

/// The most points of one nest that a place takes.
const MOST_POINTS: i64 = 16;
const MOST_SLOTS: usize = 160;
/// Before those that the points share are merged.
const MOST_EXPRS: usize = 16_000;

/// A trip of up to this many expressions mostly waits for its own results.
const SHORT_TRIP: usize = 32;

/// With more places than this, a CPU is faster going through each trip's slice of a stack in order.
const STRIDED_PLACES: i64 = 2048;

/// A loop's body as nests whose only variable, if any, is the axis.
pub struct ResidentLoop {
    axis: Var,
    nests: Vec<Nest>,
    pub slots: Slots,
}

#[derive(Clone, Copy)]
pub enum End {
    After(i64),
    /// The nests after the body's are the condition. Each place tests it for itself, and all agree.
    Unless {
        flag_slot: usize,
        body_nests: usize,
    },
}

impl ResidentLoop {
    /// `body` is nests in the order in which they run.
    pub fn of(body: &[Nest], machine: &Machine) -> Option<Self> {
        body.iter().all(Nest::is_pointwise).then_some(())?;
        let found = Self::find(body)?;
        let is_streamed = |index: &Index| !index.is_affine() && index.vars().contains(found.axis);
        let streams =
            found.nests.iter().any(|nest| nest.accesses().any(|(index, _)| is_streamed(index)));
        let fits = match machine {
            Machine::Cpu(_) => !streams || found.axis.extent <= STRIDED_PLACES,
            Machine::Gpu(_) => true,
        };
        fits.then_some(found)
    }

    /// Tries the longest axes first, each as the slowest and as the fastest part of a nest's points.
    fn find(body: &[Nest]) -> Option<Self> {
        let extents =
            body.iter().flat_map(|it| it.outer.iter().map(|var| var.extent).chain([it.rows()]));
        let lengths = extents.chain([1]).sorted().rev().dedup();
        lengths.cartesian_product([true, false]).find_map(|(length, is_slowest)| {
            // A nest that the axis does not divide is the same for all lanes.
            let share =
                |nest: &Nest| nest.rows() / if nest.rows() % length == 0 { length } else { 1 };
            let exprs = body.iter().map(|nest| nest.exprs.len() * share(nest) as usize);
            if body.iter().any(|nest| share(nest) > MOST_POINTS)
                || exprs.sum::<usize>() > MOST_EXPRS
            {
                return None;
            }
            let axis = Var { id: 0, extent: length };
            let nests = body.iter().map(|nest| {
                let own = Var { id: 1, extent: share(nest) };
                let axis = Var { extent: nest.rows() / own.extent, ..axis };
                dealt_to_lanes(nest, &if is_slowest { [axis, own] } else { [own, axis] }, own)
            });
            let nests = nests.collect_vec();
            let slots = Slots::of(&nests, &[axis]).filter(|slots| slots.count() <= MOST_SLOTS)?;
            Some(Self { axis, nests, slots })
        })
    }

    pub fn places(&self) -> i64 {
        self.axis.extent
    }

    /// Several vectors hide the latency of a chain of trips, the more so if each trip is short.
    fn lanes(&self, cpu: &Cpu) -> i64 {
        let (vector, places) = (cpu.vector_bytes as i64 / 4, self.places());
        let is_short = self.nests.iter().map(|nest| nest.exprs.len()).sum::<usize>() <= SHORT_TRIP;
        let vectors = match is_short {
            true => (places as u64).div_ceil(vector as u64 * cpu.threads as u64).clamp(2, 4),
            false => 1 + u64::from(places >= 4 * vector * cpu.threads as i64),
        };
        (vector << vectors.ilog2()).min((places as u64).next_power_of_two() as i64)
    }

    /// Where a condition's flag is kept, if that is the same for all places.
    pub fn flag_slot(&self, flag: BufferId) -> Option<usize> {
        self.slots.position(flag, &0.into())
    }

    pub fn job(&self, end: End, machine: &Machine, start: Start) -> Job {
        let places = self.places();
        let (threads, lanes, is_narrow) = match machine {
            Machine::Cpu(cpu) => (1, self.lanes(cpu), false),
            Machine::Gpu(gpu) => {
                let narrow = self.nests.iter().all(Nest::fits_32_bits)
                    && matches!(end, End::After(..0x4000_0000));
                (gpu.max_threads.min(64) as i64, 1, narrow)
            }
        };
        let signature = Signature::new(if is_narrow { Scalar::I32 } else { Scalar::I64 }, false);
        let groups = (places as u64).div_ceil((threads * lanes) as u64);
        let mut b = match machine {
            Machine::Cpu(_) => Builder::new(1),
            Machine::Gpu(gpu) => gpu.builder(threads),
        };
        let (group, thread) = (b.group(signature.index, groups), b.thread(signature.index));
        let first = b.mul_int(group, threads * lanes);
        let first = b.add(first, thread);
        let exists = b.lt_int(first, places);
        b.if_then(exists, |b| {
            let (offsets, count) =
                (b.lane_index(signature.index.lanes(lanes as u16)), lanes as u16);
            let each = b.add(first, offsets);
            let mask = (places % lanes != 0).then(|| b.lt_int(each, places));
            let place = Point::default().across(first, Lanes { var: self.axis, count, mask });
            let leads = b.eq_int(first, 0);
            let evaluator = Evaluator::new(&self.nests[0], &signature);
            let initial = self.slots.load(b, evaluator, &self.nests, &place, start);
            let run = |b: &mut Builder, nests: &[Nest], values: &[Reg]| {
                let mut values = values.to_vec();
                for nest in nests {
                    let evaluator = Evaluator::new(nest, &signature);
                    self.slots.step(b, evaluator, nest, (&place, leads), &mut values);
                }
                values
            };
            let trip = |b: &mut Builder, values: &[Reg]| run(b, &self.nests, values);
            let last = match end {
                End::After(trips) => {
                    b.repeat(signature.index, trips, &initial, |b, _, it| trip(b, it))
                }
                End::Unless { flag_slot, body_nests } => {
                    let tested = run(b, &self.nests[body_nests..], &initial);
                    b.while_loop(&tested, |b, values| b.ne_int(values[flag_slot], 0), trip)
                }
            };
            self.slots.store(b, evaluator, (&place, leads), &last, start);
        });
        signature.finish(b, groups)
    }
}
