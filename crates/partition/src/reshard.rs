//! Changes how a tensor is split, with as little traffic as a few rules find.

use itertools::Itertools;
use millstream_graph::{BinaryOp, Dims, Graph, MeshAxis, Result, Split, Value};

/// A graph of one device's blocks that is being built.
pub struct Local {
    pub graph: Graph,
    /// The device's rank.
    pub rank: Value,
    pub ranks: usize,
}

pub fn block_shape(shape: &[usize], split: &Split) -> Dims {
    shape.iter().zip(split).map(|(size, axes)| size / MeshAxis::places(axes)).collect()
}

impl Local {
    pub fn reshard(&mut self, mut block: Value, from: &Split, to: &Split) -> Result<Value> {
        let kept = |(from, to): (&Vec<_>, &Vec<_>)| {
            from.iter().zip(to).take_while(|(a, b)| a == b).count()
        };
        let kept = from.iter().zip(to).map(kept).collect_vec();
        let beyond = |split: &Split| -> Split {
            split.iter().zip(&kept).map(|(axes, &kept)| axes[kept..].to_vec()).collect()
        };
        let (mut lost, mut gained) = (beyond(from), beyond(to));
        for axis in 0..lost.len() {
            let axes = std::mem::take(&mut lost[axis]);
            if axes.is_empty() {
                continue;
            }
            let groups = MeshAxis::groups(&axes, self.ranks);
            let takes_over = |&other: &usize| {
                other != axis && lost[other].is_empty() && gained[other].starts_with(&axes)
            };
            block = match (0..lost.len()).find(takes_over) {
                Some(other) => {
                    gained[other].drain(..axes.len());
                    self.graph.all_to_all(block, [other, axis], groups)?
                }
                None => self.graph.all_gather(block, axis, groups)?,
            };
        }
        if gained.iter().all(Vec::is_empty) {
            return Ok(block);
        }
        let shape = block_shape(self.graph.shape(block), &gained);
        let starts = gained.iter().zip(&shape).map(|(axes, &size)| self.start(axes, size));
        let starts: Vec<_> = starts.try_collect()?;
        self.graph.dynamic_slice(block, &starts, &shape)
    }

    /// Where this device's block of `size` elements begins, as an integer scalar.
    pub fn start(&mut self, axes: &[MeshAxis], size: usize) -> Result<Value> {
        use millstream_graph::DType::{I32, I64};
        let dtype = if size * MeshAxis::places(axes) > i32::MAX as usize { I64 } else { I32 };
        let place = self.graph.place_along(self.rank, axes)?;
        let place = self.graph.convert(place, dtype)?;
        self.graph.binary_with(BinaryOp::Multiply, place, size as i64)
    }
}
