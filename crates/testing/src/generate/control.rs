//! Loops, branches and what passes values through.

use itertools::Itertools;
use millstream_graph::{BinaryOp, DType, Direction, Graph, Op, Result, TensorType, Value};

use super::operands::is_wide_float;
use super::{Generator, require};

const MAX_DEPTH: usize = 2;

impl Generator<'_> {
    /// Continues in `region`, with `values` as the pool.
    fn within<T>(
        &mut self,
        region: &mut Graph,
        values: Vec<Value>,
        build: impl FnOnce(&mut Self) -> T,
    ) -> T {
        std::mem::swap(&mut self.graph, region);
        let outer = std::mem::replace(&mut self.pool, values);
        self.depth += 1;
        let built = build(self);
        self.depth -= 1;
        self.pool = outer;
        std::mem::swap(&mut self.graph, region);
        built
    }

    /// Runs a few steps, and makes values of these types from what they gave.
    fn body(&mut self, types: &[TensorType]) -> Result<Vec<Value>> {
        let steps = self.rng.usize(..5);
        self.run_steps(steps);
        let result = |ty: &TensorType| {
            let value = if self.rng.bool() {
                self.like(ty)?
            } else {
                self.pick(0, |dtype| dtype == ty.dtype)?
            };
            let value = self.reshape_to(value, &ty.shape)?;
            // A loop that squares its state would soon overflow.
            if is_wide_float(ty.dtype) && self.one_in(3) {
                self.bounded(value, 4.0)
            } else {
                Ok(value)
            }
        };
        types.iter().map(result).collect()
    }

    fn several(&mut self, least: usize) -> Result<Vec<Value>> {
        (0..self.rng.usize(least..4)).map(|_| self.pick(0, |_| true)).collect()
    }

    fn types(&self, values: &[Value]) -> Vec<TensorType> {
        values.iter().map(|&value| self.ty(value)).collect()
    }
}

/// A loop that may read a row of one tensor and write a row of another at each step.
pub fn repeat(g: &mut Generator) -> Result<Vec<Value>> {
    require(g.depth < MAX_DEPTH)?;
    let count = g.choose(&[0, 1, 2, 3, 5, 5, 6]);
    let (mut carried, mut fixed) = (g.several(1)?, g.several(0)?);
    let row = g.ty(carried[0]);
    let stacked = TensorType::new(row.dtype, &[&[count.max(1)], &row.shape[..]].concat());
    let scans = stacked.elements() <= 2 * g.elements && g.rng.bool();
    let types = g.types(&carried);
    if scans {
        carried.push(g.like(&stacked)?);
        fixed.push(g.like(&stacked)?);
    }
    let (counter, limit) =
        (g.graph.scalar(DType::I32, 0), g.like(&TensorType::scalar(DType::I32))?);
    let inputs = [&[counter][..], &carried, &fixed, &[limit]].concat();
    let signature = g.types(&inputs);

    let counted = !g.one_in(4);
    let condition = g.graph.region(signature.clone(), |region, values| {
        let more = region.compare_with(Direction::Lt, values[0], count)?;
        if counted {
            return Ok(vec![more]);
        }
        let wanted = region.compare(Direction::Lt, values[0], values[values.len() - 1])?;
        Ok(vec![region.binary(BinaryOp::And, more, wanted)?])
    })?;
    let body = Graph::new().region(signature, |region, values| {
        g.within(region, values.to_vec(), |g| {
            let mut starts = vec![g.graph.scalar(DType::I32, 0); stacked.rank()];
            starts[0] = values[0];
            let one_row = [&[1], &row.shape[..]].concat();
            if scans {
                let input = g.graph.dynamic_slice(values[values.len() - 2], &starts, &one_row)?;
                g.pool.push(g.graph.reshape(input, &row.shape)?);
            }
            let mut next = g.body(&types)?;
            if scans {
                let output = g.choose(&[next[0], values[1]]);
                let output = g.graph.reshape(output, &one_row)?;
                next.push(g.graph.dynamic_update_slice(values[carried.len()], output, &starts)?);
            }
            next.insert(0, g.graph.binary_with(BinaryOp::Add, values[0], 1)?);
            Ok(next)
        })
    })?;
    g.graph.add_all(Op::While { condition, body }, &inputs)
}

pub fn branch(g: &mut Generator) -> Result<Vec<Value>> {
    require(g.depth < MAX_DEPTH)?;
    let (arguments, results) = (g.several(0)?, g.several(1)?);
    let (signature, types) = (g.types(&arguments), g.types(&results));
    let branches = (0..g.rng.usize(1..4)).map(|_| {
        Graph::new().region(signature.clone(), |region, values| {
            g.within(region, values.to_vec(), |g| g.body(&types))
        })
    });
    let op = Op::Case { branches: branches.try_collect()? };
    let index = g.like(&TensorType::scalar(DType::I32))?;
    let index = g.graph.binary_with(BinaryOp::Remainder, index, 3)?;
    g.graph.add_all(op, &[&[index][..], &arguments].concat())
}

pub fn pass_through(g: &mut Generator) -> Result<Vec<Value>> {
    let values = g.several(1)?;
    let op = if g.one_in(3) {
        Op::HostCall { channel: 1, results: g.types(&values) }
    } else {
        Op::Barrier
    };
    g.graph.add_all(op, &values)
}
