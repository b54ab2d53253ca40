//! Decides which tiles an attention nest keeps in shared memory, and how many rows a group takes.
//!
//! Near operands stay for the whole kernel, and far ones go through a ring. Operands that load the same
//! elements share a tile. A nest whose sums would not fit the registers is refused, not cut up.

use itertools::Itertools;
use millstream_graph::DType;
use millstream_kernel::index::Vars;
use millstream_kernel::scalar;

use super::Tiling;
use super::masks::{Edge, Omission, edges};
use crate::nest::{Expr, ExprId, Nest, Pairing, Pass};
use crate::schedule::gpu::matmul::core_element;
use crate::schedule::gpu::tile::mma::{
    BLOCK_ROWS, SUBGROUP, WARPGROUP, resident_groups, step_depth,
};
use crate::schedule::gpu::tile::{
    ALIGNMENT_WORDS, Axis, Format, Layout, Operand, Ring, SHARED, summing_order,
};
use crate::target::{Gpu, TensorCores};

/// The streamed positions in a tile.
pub const SPAN: usize = 64;
/// The most features that one pass sums, over all its weighted sums.
const MOST_FEATURES: usize = 128;
/// What a thread needs beside its sums and its scores.
const SPARE_REGISTERS: usize = 32;
const MOST_SCORES: usize = 2;

/// An operand's tile, and the word where that starts: in the local, or in a stage.
#[derive(Clone, Debug)]
pub struct Slot {
    pub operand: Operand,
    pub layout: Layout,
    pub offset: usize,
}

#[derive(Default)]
pub struct Slots {
    pub slots: Vec<Slot>,
    pub words: usize,
}

impl Slots {
    /// The slot's position. Operands that are the same matrix share one.
    fn add(&mut self, nest: &Nest, value: ExprId, sides: [(&Axis, usize); 2]) -> usize {
        let [(free, width), (summed, depth)] = sides;
        let operand = match nest.exprs.dtype(value) {
            // A weight's fragment has its own order along the sum, which only rows can follow.
            DType::F32 => Operand::plain(value, free, summed),
            _ => Operand::new(&nest.exprs, value, free, summed),
        };
        let layout = operand.layout(&nest.exprs, Format::Swizzled, [width, depth]);
        let same = |slot: &Slot| slot.layout == layout && is_same(nest, &slot.operand, &operand);
        self.slots.iter().position(same).unwrap_or_else(|| {
            self.slots.push(Slot { operand, layout, offset: self.words });
            self.words += layout.words();
            self.slots.len() - 1
        })
    }
}

/// Whether two matrices load the same elements, though they may name their variables differently.
fn is_same(nest: &Nest, a: &Operand, b: &Operand) -> bool {
    let (Expr::Load(first), Expr::Load(second)) = (&nest.exprs[a.value], &nest.exprs[b.value])
    else {
        return a == b;
    };
    let vars = |it: &Operand| [&it.free.0[..], &it.summed.0].concat();
    let extents =
        |it: &Operand| it.axes().map(|axis| axis.0.iter().map(|var| var.extent).collect_vec());
    let pairs = vars(a).into_iter().zip(vars(b)).collect_vec();
    let rename = |var| pairs.iter().find(|pair| pair.0 == var).map_or(var, |pair| pair.1).into();
    a == b
        || (first.buffer, first.dtype, extents(a)) == (second.buffer, second.dtype, extents(b))
            && first.guard.is_empty()
            && second.guard.is_empty()
            && first.index.is_affine()
            && first.index.substitute(&rename, &|&data| data.into()) == second.index
}

/// A sum of products, with the slots of its operands. A weight has none.
#[derive(Clone, Copy)]
pub struct Staged {
    pub sum: Pairing,
    pub near: Option<usize>,
    pub far: usize,
    pub steps: usize,
}

pub struct StagedPass {
    pub totals: Vec<ExprId>,
    pub scores: Vec<Staged>,
    pub weighted: Vec<Staged>,
    /// What one stage holds.
    pub far: Slots,
    /// Loads of one word for each streamed position, which a stage holds after its tiles.
    pub lines: Vec<ExprId>,
    /// What depends only on the row.
    pub invariants: Vec<ExprId>,
    pub omission: Omission,
}

impl StagedPass {
    pub fn stage_words(&self) -> usize {
        self.far.words + (self.lines.len() * SPAN).next_multiple_of(ALIGNMENT_WORDS)
    }
}

pub struct Staging {
    /// Their variables are the slowest of the rows and of the streamed axis.
    pub edges: Vec<Edge>,
    pub cores: TensorCores,
    pub batch: Axis,
    pub rows: Axis,
    pub streamed: Axis,
    pub features: Axis,
    pub group_rows: usize,
    pub near: Slots,
    pub passes: Vec<StagedPass>,
    pub stages: usize,
    pub resident: usize,
}

/// The extent of a tile that holds all of an axis.
pub fn padded(axis: &Axis) -> usize {
    axis.extent().next_power_of_two().max(BLOCK_ROWS)
}

impl Staging {
    /// `None` if the nest is not attention, or does not suit this GPU.
    pub fn fit(nest: &Nest, gpu: &Gpu, Tiling { warpgroups, stages }: Tiling) -> Option<Self> {
        let mut attention = nest.attention()?;
        let edges = edges(nest, &attention.rows, &attention.streamed);
        for vars in [&mut attention.rows, &mut attention.streamed] {
            vars.sort_by_key(|&var| {
                edges.iter().all(|edge| var != edge.row && var != edge.streamed)
            });
        }
        let sums =
            attention.scores.iter().chain(attention.passes.iter().flat_map(|pass| &pass.weighted));
        let elements =
            sums.map(|sum| core_element(&nest.exprs, sum.reduce)).collect::<Option<Vec<_>>>()?;
        let has_single = elements.contains(&DType::F32);
        let mut staging = Self {
            edges,
            cores: gpu
                .tensor_cores
                .map(|it| if has_single { TensorCores::Synchronous } else { it })?,
            batch: Axis(attention.batch),
            rows: Axis(attention.rows),
            streamed: Axis(attention.streamed),
            features: Axis(attention.features),
            group_rows: warpgroups * WARPGROUP * BLOCK_ROWS,
            near: Slots::default(),
            passes: Vec::new(),
            stages,
            resident: 0,
        };
        for pass in &attention.passes {
            let pass = staging.stage(nest, &attention.scores, pass)?;
            staging.passes.push(pass);
        }
        let features = padded(&staging.features);
        let sums: usize =
            staging.passes.iter().map(|pass| pass.weighted.len() * features / 2).sum();
        let scores = staging.passes.iter().map(|pass| pass.scores.len()).max()?;
        let sums_per_thread = sums + scores * SPAN / 2;
        staging.resident = resident_groups(
            gpu,
            staging.threads(),
            sums_per_thread + SPARE_REGISTERS,
            4 * staging.words(),
        );
        let fits = staging.resident > 0
            && 2 * sums <= MOST_FEATURES
            && scores <= MOST_SCORES
            && attention.scores.iter().all(|score| !nest.holds_reduction(score.near))
            && nest.loads().count() + nest.stores.len() <= gpu.max_buffers;
        fits.then_some(staging)
    }

    fn stage(&mut self, nest: &Nest, scores: &[Pairing], pass: &Pass) -> Option<StagedPass> {
        let totals = pass.totals.iter().flat_map(|&id| nest.exprs.reduction(id).operands.clone());
        let roots = totals.chain(pass.weighted.iter().map(|sum| sum.near)).collect_vec();
        let is_result = |id| matches!(nest.exprs[id], Expr::Reduce(_));
        let needed = nest.exprs.needed(&roots, is_result);
        let mut far = Slots::default();
        let steps = |sum: &Pairing, depth: usize| {
            depth.div_ceil(step_depth(scalar::storage(nest.exprs.dtype(sum.far))))
        };
        let scores = scores.iter().filter(|score| needed.contains(&score.reduce)).map(|&sum| {
            let summed = &nest.exprs.reduction(sum.reduce).vars;
            let k = summing_order(&nest.exprs, summed, &[(sum.far, &self.streamed)]);
            let depth = (&k, padded(&k));
            let near = self.near.add(nest, sum.near, [(&self.rows, self.group_rows), depth]);
            let far = far.add(nest, sum.far, [(&self.streamed, SPAN), depth]);
            Staged { sum, near: Some(near), far, steps: steps(&sum, k.extent()) }
        });
        let scores = scores.collect_vec();
        let weighted = pass.weighted.iter().map(|&sum| {
            let sides = [(&self.streamed, SPAN), (&self.features, padded(&self.features))];
            Staged { sum, near: None, far: far.add(nest, sum.far, sides), steps: steps(&sum, SPAN) }
        });
        let weighted = weighted.collect_vec();
        let sides = [&self.rows, &self.streamed].map(|axis| Vars::of(&axis.0));
        let varies = |id: ExprId| sides.map(|side| nest.exprs.vars(id).meets(side));
        let is_line = |&id: &ExprId| {
            matches!(&nest.exprs[id], Expr::Load(load) if load.dtype.bytes() == 4)
                && varies(id) == [false, true]
        };
        (!scores.is_empty()).then(|| StagedPass {
            totals: pass.totals.clone(),
            scores,
            weighted,
            far,
            lines: needed.iter().copied().filter(is_line).collect(),
            invariants: needed
                .iter()
                .copied()
                .filter(|&id| !varies(id)[1] && !is_result(id))
                .collect(),
            omission: Omission::of(nest, pass, &self.edges, sides),
        })
    }

    pub fn threads(&self) -> usize {
        self.group_rows / BLOCK_ROWS * SUBGROUP
    }

    pub fn row_tiles(&self) -> usize {
        self.rows.extent().div_ceil(self.group_rows)
    }

    pub fn groups(&self) -> usize {
        self.batch.extent() * self.row_tiles()
    }

    pub fn words(&self) -> usize {
        let stage = self.passes.iter().map(|pass| pass.stage_words()).max().unwrap_or(0);
        self.first_stage() + self.stages * stage
    }

    pub fn ring(&self, pass: &StagedPass) -> Ring {
        let (first, stride) = (self.first_stage(), pass.stage_words());
        Ring { memory: SHARED, first, stride, stages: self.stages }
    }

    /// The word after the near tiles is where the group votes.
    fn first_stage(&self) -> usize {
        self.near.words + ALIGNMENT_WORDS
    }
}
