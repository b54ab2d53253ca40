//! Questions about how a value was made.

use millstream_graph::{BinaryOp, Dims, Graph, Monoid, Node, Op, Scalar, UnaryOp, Value};

pub trait Patterns {
    fn producer(&self, value: Value) -> &Node;

    fn op(&self, value: Value) -> &Op {
        &self.producer(value).op
    }

    /// The first input of the node that made `value`.
    fn source(&self, value: Value) -> Value {
        self.producer(value).inputs[0]
    }

    /// The one value of a constant's elements.
    fn uniform(&self, value: Value) -> Option<Scalar> {
        match self.op(value) {
            Op::Constant(literal) => literal.as_splat(),
            _ => None,
        }
    }

    /// Whether every element is the real number `number`, with its sign if that is a float's zero.
    fn is_all(&self, value: Value, number: f64) -> bool {
        match self.uniform(value) {
            Some(Scalar::Int(int)) => int as f64 == number,
            Some(Scalar::Float(float)) => float.to_bits() == number.to_bits(),
            _ => false,
        }
    }

    /// Whether every element is what a reduction by `monoid` starts from.
    fn is_identity(&self, value: Value, monoid: Monoid) -> bool {
        let Op::Constant(literal) = self.op(value) else { return false };
        literal.is_splat() && literal.bytes() == monoid.identity(literal.ty().dtype).bytes()
    }

    fn as_integer(&self, value: Value) -> Option<i128> {
        match self.uniform(value)? {
            Scalar::Int(int) => Some(int),
            _ => None,
        }
    }

    fn as_unary(&self, value: Value, op: UnaryOp) -> Option<Value> {
        (*self.op(value) == Op::Unary(op)).then(|| self.source(value))
    }

    fn as_binary(&self, value: Value, op: BinaryOp) -> Option<[Value; 2]> {
        let node = self.producer(value);
        (node.op == Op::Binary(op)).then(|| [node.inputs[0], node.inputs[1]])
    }

    /// The source and the axes that it takes.
    fn as_broadcast(&self, value: Value) -> Option<(Value, Dims)> {
        match self.op(value) {
            Op::Broadcast { axes, .. } => Some((self.source(value), axes.clone())),
            _ => None,
        }
    }

    /// The source and the permutation.
    fn as_transpose(&self, value: Value) -> Option<(Value, Dims)> {
        match self.op(value) {
            Op::Transpose(permutation) => Some((self.source(value), permutation.clone())),
            _ => None,
        }
    }

    /// The axes that a plain sum from zero runs over.
    fn summed_axes<'a>(&self, node: &'a Node) -> Option<&'a Dims> {
        let Op::Reduce { axes, combiner } = &node.op else { return None };
        let plain = Monoid::of(combiner) == Some(Monoid::Add)
            && self.is_identity(node.inputs[1], Monoid::Add);
        plain.then_some(axes)
    }
}

impl Patterns for Graph {
    fn producer(&self, value: Value) -> &Node {
        self.node(value.node)
    }
}

/// Whether a gather takes pieces so large that a product can read them where they are.
pub fn gathers_matrices(op: &Op) -> bool {
    /// A piece of this many elements is worth an address of its own.
    const LEAST_ELEMENTS: usize = 1 << 10;
    let Op::Gather { slice_sizes, .. } = op else { return false };
    slice_sizes.iter().filter(|&&size| size > 1).count() > 1
        && slice_sizes.iter().product::<usize>() >= LEAST_ELEMENTS
}
