//! Shorthands for adding nodes to a graph. Those that would change nothing add none.

use std::sync::Arc;

use itertools::Itertools;

use crate::{
    BinaryOp, Comparison, DType, Dims, Direction, Dot, Error, Graph, Literal, Monoid, Op, PadAxis,
    Precision, Region, Result, Scalar, SliceAxis, TensorType, UnaryOp, Value,
};

impl Graph {
    pub fn dtype(&self, value: Value) -> DType {
        self.ty(value).dtype
    }

    pub fn shape(&self, value: Value) -> &Dims {
        &self.ty(value).shape
    }

    /// The contents of `value`, if a constant node defines it.
    pub fn literal(&self, value: Value) -> Option<&Literal> {
        match &self.node(value.node).op {
            Op::Constant(literal) => Some(literal),
            _ => None,
        }
    }

    /// Appends a node and returns all its results.
    pub fn add_all(&mut self, op: Op, inputs: &[Value]) -> Result<Vec<Value>> {
        let id = self.add_node(op, inputs)?;
        Ok(self.results(id).collect())
    }

    pub fn constant(&mut self, literal: Literal) -> Value {
        let ty = literal.ty().clone();
        self.push(Op::Constant(literal), &[], [ty].into()).result(0)
    }

    pub fn splat(&mut self, ty: TensorType, value: impl Into<Scalar>) -> Value {
        self.constant(Literal::splat(ty, value))
    }

    pub fn scalar(&mut self, dtype: DType, value: impl Into<Scalar>) -> Value {
        self.constant(Literal::scalar(dtype, value))
    }

    pub fn full_like(&mut self, like: Value, value: impl Into<Scalar>) -> Value {
        self.splat(self.ty(like).clone(), value)
    }

    pub fn iota(&mut self, ty: TensorType, axis: usize) -> Result<Value> {
        self.add(Op::Iota { ty, axis }, &[])
    }

    /// Appends an elementwise op, first broadcasting inputs of rank zero to the others' shape.
    pub fn elementwise(&mut self, op: Op, inputs: &[Value]) -> Result<Value> {
        let shape = inputs.iter().map(|&input| self.shape(input)).find(|shape| !shape.is_empty());
        let shape = shape.cloned().unwrap_or_default();
        let spread = |&input: &Value| match self.ty(input).rank() {
            0 => self.broadcast(input, &shape, &[]),
            _ => Ok(input),
        };
        let inputs: Vec<Value> = inputs.iter().map(spread).try_collect()?;
        self.add(op, &inputs)
    }

    pub fn unary(&mut self, op: UnaryOp, input: Value) -> Result<Value> {
        self.add(Op::Unary(op), &[input])
    }

    pub fn binary(&mut self, op: BinaryOp, lhs: Value, rhs: Value) -> Result<Value> {
        self.elementwise(Op::Binary(op), &[lhs, rhs])
    }

    /// Applies `op` with a constant on the right.
    pub fn binary_with(
        &mut self,
        op: BinaryOp,
        lhs: Value,
        rhs: impl Into<Scalar>,
    ) -> Result<Value> {
        let rhs = self.full_like(lhs, rhs);
        self.binary(op, lhs, rhs)
    }

    pub fn compare(&mut self, direction: Direction, lhs: Value, rhs: Value) -> Result<Value> {
        self.elementwise(Op::Compare(Comparison { direction, total_order: false }), &[lhs, rhs])
    }

    /// Compares with a constant on the right.
    pub fn compare_with(
        &mut self,
        direction: Direction,
        lhs: Value,
        rhs: impl Into<Scalar>,
    ) -> Result<Value> {
        let rhs = self.full_like(lhs, rhs);
        self.compare(direction, lhs, rhs)
    }

    pub fn select(&mut self, condition: Value, then: Value, otherwise: Value) -> Result<Value> {
        self.elementwise(Op::Select, &[condition, then, otherwise])
    }

    pub fn convert(&mut self, input: Value, dtype: DType) -> Result<Value> {
        self.add_unless(self.dtype(input) == dtype, Op::Convert(dtype), &[input])
    }

    pub fn bitcast(&mut self, input: Value, dtype: DType) -> Result<Value> {
        self.add_unless(self.dtype(input) == dtype, Op::Bitcast(dtype), &[input])
    }

    /// Input axis `i` becomes axis `axes[i]` of `shape`.
    pub fn broadcast(&mut self, input: Value, shape: &[usize], axes: &[usize]) -> Result<Value> {
        let same = self.shape(input)[..] == *shape && self.is_every_axis(input, axes);
        self.add_unless(same, Op::Broadcast { shape: shape.into(), axes: axes.into() }, &[input])
    }

    pub fn reshape(&mut self, input: Value, shape: &[usize]) -> Result<Value> {
        self.add_unless(self.shape(input)[..] == *shape, Op::Reshape(shape.into()), &[input])
    }

    pub fn transpose(&mut self, input: Value, permutation: &[usize]) -> Result<Value> {
        let same = self.is_every_axis(input, permutation);
        self.add_unless(same, Op::Transpose(permutation.into()), &[input])
    }

    pub fn reverse(&mut self, input: Value, axes: &[usize]) -> Result<Value> {
        self.add_unless(axes.is_empty(), Op::Reverse(axes.into()), &[input])
    }

    pub fn slice(&mut self, input: Value, axes: &[SliceAxis]) -> Result<Value> {
        let same = axes.iter().copied().eq(self.shape(input).iter().map(|&size| whole(size)));
        self.add_unless(same, Op::Slice(axes.into()), &[input])
    }

    /// Keeps `range` along one axis, and all of the others.
    pub fn slice_axis(
        &mut self,
        input: Value,
        axis: usize,
        range: std::ops::Range<usize>,
    ) -> Result<Value> {
        let mut axes = self.shape(input).iter().map(|&size| whole(size)).collect_vec();
        *axes.get_mut(axis).ok_or_else(|| no_axis("slice", axis))? =
            SliceAxis { start: range.start, limit: range.end, stride: 1 };
        self.slice(input, &axes)
    }

    pub fn pad(&mut self, input: Value, padding: Value, axes: &[PadAxis]) -> Result<Value> {
        let same = axes.len() == self.ty(input).rank()
            && axes.iter().all(|axis| *axis == PadAxis::default());
        self.add_unless(same, Op::Pad(axes.into()), &[input, padding])
    }

    /// Pads the two ends of one axis with a constant.
    pub fn pad_axis(
        &mut self,
        input: Value,
        axis: usize,
        [low, high]: [usize; 2],
        padding: impl Into<Scalar>,
    ) -> Result<Value> {
        let mut axes = vec![PadAxis::default(); self.ty(input).rank()];
        *axes.get_mut(axis).ok_or_else(|| no_axis("pad", axis))? =
            PadAxis { low: low as i64, high: high as i64, interior: 0 };
        let padding = self.scalar(self.dtype(input), padding);
        self.pad(input, padding, &axes)
    }

    pub fn concatenate(&mut self, inputs: &[Value], axis: usize) -> Result<Value> {
        let same = matches!(inputs, &[only] if axis < self.ty(only).rank());
        self.add_unless(same, Op::Concatenate { axis }, inputs)
    }

    pub fn dynamic_slice(
        &mut self,
        input: Value,
        starts: &[Value],
        shape: &[usize],
    ) -> Result<Value> {
        self.add(Op::DynamicSlice(shape.into()), &[&[input], starts].concat())
    }

    pub fn dynamic_update_slice(
        &mut self,
        input: Value,
        update: Value,
        starts: &[Value],
    ) -> Result<Value> {
        self.add(Op::DynamicUpdateSlice, &[&[input, update], starts].concat())
    }

    /// Reduces from the monoid's identity.
    pub fn reduce(&mut self, monoid: Monoid, input: Value, axes: &[usize]) -> Result<Value> {
        let dtype = self.dtype(input);
        let initial = self.constant(monoid.identity(dtype));
        self.add(
            Op::Reduce { axes: axes.into(), combiner: monoid.region(dtype)? },
            &[input, initial],
        )
    }

    /// Multiplies the matrices in the last two axes at full precision; the other axes are a batch.
    pub fn matmul(&mut self, lhs: Value, rhs: Value) -> Result<Value> {
        let batch = self.ty(lhs).rank().saturating_sub(2);
        let dot = Dot {
            lhs_batch: (0..batch).collect(),
            rhs_batch: (0..batch).collect(),
            lhs_contract: [batch + 1][..].into(),
            rhs_contract: [batch][..].into(),
            dtype: self.dtype(lhs),
            precision: Precision::Highest,
        };
        self.add(Op::Dot(Box::new(dot)), &[lhs, rhs])
    }

    /// Copies `callee`'s nodes here, with `arguments` for its parameters, and returns its outputs.
    /// Nodes keep their origin if they have one.
    pub fn inline(&mut self, callee: &Graph, arguments: &[Value]) -> Result<Vec<Value>> {
        let expected = || callee.parameters().iter().map(|&parameter| callee.ty(parameter));
        let given = || arguments.iter().map(|&argument| self.ty(argument));
        if !expected().eq(given()) {
            let (expected, given) = (expected().join(", "), given().join(", "));
            return Err(Error::Invalid(format!("call: expected ({expected}), got ({given})")));
        }
        let outer = self.origin.clone();
        // Each node's first result; the rest follow it, since a parameter has only one.
        let mut firsts: Vec<Value> = Vec::with_capacity(callee.nodes().len());
        let copy_of = |firsts: &[Value], value: &Value| {
            let first = firsts[value.node.index()];
            Value { node: first.node, result: first.result + value.result }
        };
        for node in callee.nodes() {
            let known = node.origin.name.is_some() || node.origin.source.is_some();
            self.origin = if known { node.origin.clone() } else { outer.clone() };
            let inputs = node.inputs.iter().map(|input| copy_of(&firsts, input)).collect_vec();
            firsts.push(match node.op {
                Op::Parameter(position) => arguments[position],
                _ => self.push(node.op.clone(), &inputs, node.types.clone()).result(0),
            });
        }
        self.origin = outer;
        Ok(callee.outputs.iter().map(|output| copy_of(&firsts, output)).collect())
    }

    /// Builds a region with these parameters, whose nodes take this graph's current origin.
    pub fn region(
        &self,
        parameters: impl IntoIterator<Item = TensorType>,
        build: impl FnOnce(&mut Graph, &[Value]) -> Result<Vec<Value>>,
    ) -> Result<Region> {
        let mut region = Graph::new();
        region.origin = self.origin.clone();
        let parameters = parameters.into_iter().map(|ty| region.parameter(ty)).collect_vec();
        region.outputs = build(&mut region, &parameters)?;
        Ok(Arc::new(region))
    }

    /// Appends a loop that runs `count` times, and returns the carried values after it. `body` gets
    /// an i32 counter from zero, the carried values and the fixed ones, and returns the next carried.
    pub fn repeat(
        &mut self,
        count: usize,
        carried: &[Value],
        fixed: &[Value],
        body: impl FnOnce(&mut Graph, Value, &[Value], &[Value]) -> Result<Vec<Value>>,
    ) -> Result<Vec<Value>> {
        let count = i32::try_from(count)
            .map_err(|_| Error::Unsupported(format!("a counted loop of {count} steps")))?;
        let inputs = [&[self.scalar(DType::I32, 0)], carried, fixed].concat();
        let types = || inputs.iter().map(|&input| self.ty(input).clone());
        let condition = self.region(types(), |region, values| {
            Ok(vec![region.compare_with(Direction::Lt, values[0], count)?])
        })?;
        let body = self.region(types(), |region, values| {
            let (carried, fixed) = values[1..].split_at(carried.len());
            let mut next = body(region, values[0], carried, fixed)?;
            next.insert(0, region.binary_with(BinaryOp::Add, values[0], 1)?);
            Ok(next)
        })?;
        Ok(self.add_all(Op::While { condition, body }, &inputs)?.split_off(1))
    }

    fn add_unless(&mut self, changes_nothing: bool, op: Op, inputs: &[Value]) -> Result<Value> {
        if changes_nothing { Ok(inputs[0]) } else { self.add(op, inputs) }
    }

    fn is_every_axis(&self, value: Value, axes: &[usize]) -> bool {
        axes.iter().copied().eq(0..self.ty(value).rank())
    }
}

fn whole(size: usize) -> SliceAxis {
    SliceAxis { start: 0, limit: size, stride: 1 }
}

fn no_axis(op: &str, axis: usize) -> Error {
    Error::Invalid(format!("{op}: there is no axis {axis}"))
}
