//! Tensors of one shape with arithmetic operators, so that formulas read as they are printed.

use std::cell::RefCell;
use std::ops;

use millstream_graph::{
    BinaryOp, Comparison, DType, Direction, Error, Graph, Op, Result, UnaryOp, Value,
};

/// A graph that is being added to. The first error is kept until `finish`.
pub struct Formulas<'g> {
    graph: RefCell<&'g mut Graph>,
    error: RefCell<Option<Error>>,
}

impl<'g> Formulas<'g> {
    pub fn new(graph: &'g mut Graph) -> Self {
        Self { graph: RefCell::new(graph), error: RefCell::new(None) }
    }

    pub fn real(&'g self, value: Value) -> Real<'g> {
        Real { formulas: self, value }
    }

    pub fn finish<T>(&self, result: T) -> Result<T> {
        self.error.take().map_or(Ok(result), Err)
    }
}

/// A tensor of real numbers, or of booleans.
#[derive(Clone, Copy)]
pub struct Real<'g> {
    formulas: &'g Formulas<'g>,
    pub value: Value,
}

/// A tensor, or a number that stands for a tensor like its neighbour in a formula.
pub trait Operand<'g>: Copy {
    fn beside(self, neighbour: Real<'g>) -> Real<'g>;
}

impl<'g> Operand<'g> for Real<'g> {
    fn beside(self, _: Real<'g>) -> Real<'g> {
        self
    }
}

impl<'g> Operand<'g> for f64 {
    fn beside(self, neighbour: Real<'g>) -> Real<'g> {
        let value = neighbour.formulas.graph.borrow_mut().full_like(neighbour.value, self);
        Real { value, ..neighbour }
    }
}

macro_rules! functions {
    ($($name:ident => $op:ident),*) => {$(
        pub fn $name(self) -> Self {
            self.apply(Op::Unary(UnaryOp::$op), &[self])
        }
    )*};
}

macro_rules! relations {
    ($($name:ident => $direction:ident),*) => {$(
        pub fn $name(self, other: impl Operand<'g>) -> Self {
            self.compare(Comparison { direction: Direction::$direction, total_order: false }, other)
        }
    )*};
}

impl<'g> Real<'g> {
    fn apply(self, op: Op, inputs: &[Self]) -> Self {
        let inputs: Vec<_> = inputs.iter().map(|input| input.value).collect();
        let value = self.formulas.graph.borrow_mut().add(op, &inputs).unwrap_or_else(|error| {
            self.formulas.error.borrow_mut().get_or_insert(error);
            self.value
        });
        Self { value, ..self }
    }

    pub fn binary(self, op: BinaryOp, other: impl Operand<'g>) -> Self {
        self.apply(Op::Binary(op), &[self, other.beside(self)])
    }

    pub fn compare(self, comparison: Comparison, other: impl Operand<'g>) -> Self {
        self.apply(Op::Compare(comparison), &[self, other.beside(self)])
    }

    functions!(
        abs => Abs, sqrt => Sqrt, exp => Exp, expm1 => Expm1, log => Log, log1p => Log1p,
        sin => Sin, cos => Cos, is_finite => IsFinite
    );
    relations!(eq => Eq, ne => Ne, lt => Lt, gt => Gt);

    /// `self * factor + addend`, rounded once.
    pub fn fma(self, factor: Self, addend: impl Operand<'g>) -> Self {
        self.apply(Op::Fma, &[self, factor, addend.beside(self)])
    }

    /// This tensor, except where `condition` holds.
    pub fn unless(self, condition: Self, instead: impl Operand<'g>) -> Self {
        self.apply(Op::Select, &[condition, instead.beside(self), self])
    }

    pub fn is_nan(self) -> Self {
        self.ne(self)
    }

    pub fn is_infinite(self) -> Self {
        self.abs().eq(f64::INFINITY)
    }

    /// `magnitude`, which must not be negative, with this tensor's sign bit.
    pub fn signing(self, magnitude: impl Operand<'g>) -> Self {
        let magnitude = magnitude.beside(self);
        let negative =
            self.compare(Comparison { direction: Direction::Lt, total_order: true }, 0.0);
        magnitude.unless(negative, -magnitude)
    }

    pub fn dtype(self) -> DType {
        self.formulas.graph.borrow().dtype(self.value)
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident => $op:ident),*) => {$(
        impl<'g, T: Operand<'g>> ops::$trait<T> for Real<'g> {
            type Output = Self;

            fn $method(self, other: T) -> Self {
                self.binary(BinaryOp::$op, other)
            }
        }
    )*};
}

operators!(
    Add add => Add, Sub sub => Subtract, Mul mul => Multiply, Div div => Divide,
    BitAnd bitand => And, BitOr bitor => Or
);

impl ops::Neg for Real<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self.apply(Op::Unary(UnaryOp::Negate), &[self])
    }
}

impl ops::Not for Real<'_> {
    type Output = Self;

    fn not(self) -> Self {
        self.apply(Op::Unary(UnaryOp::Not), &[self])
    }
}
