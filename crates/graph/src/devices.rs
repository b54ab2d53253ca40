//! Ops of a program that runs on several devices at once, each of which has a rank from zero.

use itertools::Itertools;

use crate::{BinaryOp, DType, Dims, Direction, Error, Graph, Literal, Monoid, Op, Result};
use crate::{TensorType, Value};

/// Lists of ranks, all of one length, that hold each rank once.
pub type Groups = Vec<Dims>;

/// How an [`Op::Exchange`] moves a tensor between devices.
#[derive(Clone, Debug, PartialEq, Eq, Hash, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Exchange {
    /// The result has a new first axis, with the input of each member of the device's group.
    AllGather { groups: Groups },
    /// Row `i` of the input goes to member `i`, and row `i` of the result comes from it.
    AllToAll { groups: Groups },
    /// Each rank gets the input of `sources[rank]`.
    Permute { sources: Dims },
}

/// A peer's rank, and which of a tensor's equal pieces goes to it or comes from it.
pub type Route = (usize, usize);

impl Exchange {
    pub fn ranks(&self) -> usize {
        match self {
            Self::AllGather { groups } | Self::AllToAll { groups } => {
                groups.iter().map(Dims::len).sum()
            }
            Self::Permute { sources } => sources.len(),
        }
    }

    /// What a rank sends, and what it receives. The received pieces make up the whole result.
    pub fn routes(&self, rank: usize) -> (Vec<Route>, Vec<Route>) {
        let members = |groups: &Groups| {
            let group = groups.iter().find(|group| group.contains(&rank));
            group.into_iter().flatten().copied().zip(0..).collect_vec()
        };
        match self {
            Self::AllGather { groups } => {
                let members = members(groups);
                (members.iter().map(|&(peer, _)| (peer, 0)).collect(), members)
            }
            Self::AllToAll { groups } => (members(groups), members(groups)),
            Self::Permute { sources } => {
                let targets = sources.iter().positions(|&source| source == rank);
                (targets.map(|peer| (peer, 0)).collect(), vec![(sources[rank], 0)])
            }
        }
    }
}

/// An axis of a mesh of devices. A device's place along it is `rank / stride % size`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MeshAxis {
    pub stride: usize,
    pub size: usize,
}

impl MeshAxis {
    /// Whether a device's place along one says anything about its place along the other.
    pub fn overlaps(self, other: Self) -> bool {
        let is_below = |a: Self, b: Self| b.stride.is_multiple_of(a.stride * a.size);
        !is_below(self, other) && !is_below(other, self)
    }

    /// The number of places along all of `axes` together.
    pub fn places(axes: &[Self]) -> usize {
        axes.iter().fold(1, |count, axis| count.saturating_mul(axis.size))
    }

    /// The ranks that differ only along `axes`, in order of their place, the first axis slowest.
    pub fn groups(axes: &[Self], ranks: usize) -> Groups {
        let offsets = axes.iter().fold(vec![0], |offsets, axis| {
            let steps = (0..axis.size).map(|place| place * axis.stride);
            offsets.into_iter().cartesian_product(steps).map(|(a, b)| a + b).collect()
        });
        let is_first = |rank: &usize| axes.iter().all(|a| (rank / a.stride).is_multiple_of(a.size));
        let firsts = (0..ranks).filter(is_first);
        firsts.map(|first| offsets.iter().map(|offset| first + offset).collect()).collect()
    }
}

/// For each axis of a tensor, the mesh axes along which it is cut into equal blocks.
pub type Split = Vec<Vec<MeshAxis>>;

/// Ops that partitioning removes. Until then, tensors have the shape of all their blocks together.
#[derive(Clone, Debug, PartialEq, Eq, Hash, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum MeshOp {
    /// The device's rank, as a u32 scalar.
    Rank,
    /// Combines the inputs of the members of the device's group.
    AllReduce { groups: Groups, monoid: Monoid },
    /// Returns its input, split like this. The tensor axes in `open` may be split further.
    Constrain { split: Split, open: Dims },
    /// Returns the device's own block. From here on, the program itself handles the `manual` axes.
    Enter { split: Split, manual: Vec<MeshAxis> },
    /// The inverse of `Enter`: the input is the device's block of the result.
    Leave { split: Split, manual: Vec<MeshAxis> },
}

/// Where the blocks of a program's parameter or result are.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Sharding {
    pub split: Split,
    /// The tensor axes that may be split further.
    pub open: Dims,
    /// The rank at each position of the mesh. Empty if that is the position itself.
    pub ranks: Dims,
}

/// What a program's caller fixes about its parameters and results.
#[derive(Clone, Debug, Default)]
pub struct Shardings {
    pub parameters: Vec<Option<Sharding>>,
    pub results: Vec<Option<Sharding>>,
}

fn group_size(groups: &Groups) -> usize {
    groups.first().map_or(0, Dims::len)
}

/// StableHLO's collectives.
impl Graph {
    pub fn exchange(&mut self, exchange: Exchange, input: Value) -> Result<Value> {
        self.add(Op::Exchange { exchange, purpose: 0 }, &[input])
    }

    pub fn all_reduce(&mut self, input: Value, monoid: Monoid, groups: Groups) -> Result<Value> {
        if group_size(&groups) == 1 || self.ty(input).elements() == 0 {
            return Ok(input);
        }
        self.add(Op::Mesh(MeshOp::AllReduce { groups, monoid }), &[input])
    }

    /// Concatenates the members' inputs along `axis`.
    pub fn all_gather(&mut self, input: Value, axis: usize, groups: Groups) -> Result<Value> {
        let rows = self.exchange(Exchange::AllGather { groups }, input)?;
        self.join_rows(rows, axis)
    }

    /// Deals out the blocks along `from`, and concatenates those that arrive along `to`.
    pub fn all_to_all(
        &mut self,
        input: Value,
        [from, to]: [usize; 2],
        groups: Groups,
    ) -> Result<Value> {
        let rows = self.deal(input, from, groups)?;
        self.join_rows(rows, to)
    }

    /// Combines the members' inputs, and gives each its block along `axis`.
    pub fn reduce_scatter(
        &mut self,
        input: Value,
        monoid: Monoid,
        axis: usize,
        groups: Groups,
    ) -> Result<Value> {
        let rows = self.deal(input, axis, groups)?;
        self.reduce(monoid, rows, &[0])
    }

    /// Gives each rank the input of its source, or zeros if it has none.
    pub fn permute(&mut self, input: Value, sources: &[Option<usize>]) -> Result<Value> {
        let total = sources.iter().zip(0..).map(|(source, own)| source.unwrap_or(own)).collect();
        let moved = self.exchange(Exchange::Permute { sources: total }, input)?;
        if sources.iter().all(Option::is_some) {
            return Ok(moved);
        }
        let table = sources.iter().map(|source| u8::from(source.is_some())).collect_vec();
        let table = Literal::new(TensorType::new(DType::Bool, &[sources.len()]), table)?;
        let (table, rank) = (self.constant(table), self.rank()?);
        let has_source = self.dynamic_slice(table, &[rank], &[1])?;
        let (has_source, zeros) = (self.reshape(has_source, &[])?, self.full_like(input, 0));
        self.select(has_source, moved, zeros)
    }

    pub fn rank(&mut self) -> Result<Value> {
        self.add(Op::Mesh(MeshOp::Rank), &[])
    }

    /// The place of the device with this rank along `axes` together, the first axis slowest.
    pub fn place_along(&mut self, rank: Value, axes: &[MeshAxis]) -> Result<Value> {
        let mut place = self.full_like(rank, 0);
        for axis in axes {
            let above = self.binary_with(BinaryOp::Divide, rank, axis.stride as i64)?;
            let own = self.binary_with(BinaryOp::Remainder, above, axis.size as i64)?;
            let scaled = self.binary_with(BinaryOp::Multiply, place, axis.size as i64)?;
            place = self.binary(BinaryOp::Add, scaled, own)?;
        }
        Ok(place)
    }

    /// Makes a host call on one of `ranks` devices, with whole tensors, and gives all its results.
    pub fn call_host_once(
        &mut self,
        call: Op,
        inputs: &[Value],
        root: usize,
        ranks: usize,
    ) -> Result<Vec<Value>> {
        let rank = self.rank()?;
        let is_root = self.compare_with(Direction::Eq, rank, root as i64)?;
        let mut operands = vec![self.convert(is_root, DType::I32)?];
        for &input in inputs {
            // Every device takes part in gathering, so that must not happen inside the branch.
            let split = vec![Vec::new(); self.ty(input).rank()];
            let whole = MeshOp::Constrain { split, open: Dims::new() };
            operands.push(self.add(Op::Mesh(whole), &[input])?);
        }
        let types = || inputs.iter().map(|&input| self.ty(input).clone());
        let calling = self.region(types(), |region, inputs| region.add_all(call, inputs))?;
        let idle = self.region(types(), |region, _| {
            Ok(calling.outputs.iter().map(|&it| region.splat(calling.ty(it).clone(), 0)).collect())
        })?;
        let results = self.add_all(Op::Case { branches: vec![idle, calling] }, &operands)?;
        results.into_iter().map(|result| self.permute(result, &vec![Some(root); ranks])).collect()
    }

    /// Sends each member its block along `axis`, and returns a row from each.
    fn deal(&mut self, input: Value, axis: usize, groups: Groups) -> Result<Value> {
        let (mut shape, members) = (self.shape(input).clone(), group_size(&groups).max(1));
        *shape.get_mut(axis).ok_or_else(|| no_axis(axis))? /= members;
        shape.insert(axis, members);
        let blocks = self.reshape(input, &shape)?;
        let order = [axis].into_iter().chain(self.ty(blocks).other_axes(&[axis])).collect_vec();
        let rows = self.transpose(blocks, &order)?;
        self.exchange(Exchange::AllToAll { groups }, rows)
    }

    fn join_rows(&mut self, rows: Value, axis: usize) -> Result<Value> {
        let mut shape = self.shape(rows).clone();
        let members = shape.remove(0);
        *shape.get_mut(axis).ok_or_else(|| no_axis(axis))? *= members;
        let mut order = (1..=shape.len()).collect_vec();
        order.insert(axis, 0);
        let blocks = self.transpose(rows, &order)?;
        self.reshape(blocks, &shape)
    }
}

fn no_axis(axis: usize) -> Error {
    Error::Invalid(format!("a collective's operand has no axis {axis}"))
}
