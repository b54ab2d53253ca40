//! The attributes of each op. One table serves printing and reading, so the two cannot disagree.

use std::fmt;
use std::sync::Arc;

use strum::IntoEnumIterator;

use super::parse::{Parsed, Parser};
use super::print::Printer;
use crate::{
    Blas, BlasCall, BlasRoutine, Comparison, Convolution, ConvolutionAxes, DType, Dims, Direction,
    Dot, Exchange, FftKind, IndexingAxes, MatrixOp, MeshAxis, MeshOp, Monoid, Op, PadAxis,
    Precision, RandomAlgorithm, Region, SliceAxis, StoredMatrix, Structure, TensorType, WindowAxis,
};

pub trait Attribute: Sized + PartialEq {
    fn print(&self, printer: &mut Printer) -> fmt::Result;

    fn parse(parser: &mut Parser) -> Parsed<Self>;

    /// Prints ` name=value`, unless the value is the default.
    fn print_field(&self, name: &str, default: Option<Self>, printer: &mut Printer) -> fmt::Result {
        if default.as_ref() == Some(self) {
            return Ok(());
        }
        write!(printer, " {name}=")?;
        self.print(printer)
    }

    fn parse_field(name: &str, default: Option<Self>, parser: &mut Parser) -> Parsed<Self> {
        if parser.eat_key(name) {
            return Self::parse(parser);
        }
        default.ok_or_else(|| parser.expected(&format!("`{name}=`")))
    }
}

macro_rules! words {
    ($($ty:ty: $what:literal, $text:expr;)*) => {$(
        impl Attribute for $ty {
            fn print(&self, printer: &mut Printer) -> fmt::Result {
                write!(printer, "{}", $text(self))
            }

            fn parse(parser: &mut Parser) -> Parsed<Self> {
                parser.word_as($what, |word| word.parse().ok())
            }
        }
    )*};
}

words! {
    usize: "a whole number", Clone::clone;
    u32: "a whole number", Clone::clone;
    i64: "an integer", Clone::clone;
    bool: "`true` or `false`", Clone::clone;
    DType: "an element type", Clone::clone;
    Direction: "a direction", <&str>::from;
    Precision: "a precision", <&str>::from;
    Monoid: "a combiner", <&str>::from;
    FftKind: "a kind of transform", <&str>::from;
    RandomAlgorithm: "an algorithm", <&str>::from;
    BlasRoutine: "a routine", <&str>::from;
    Structure: "a structure", <&str>::from;
}

fn print_list<T: Attribute>(items: &[T], printer: &mut Printer) -> fmt::Result {
    write!(printer, "[")?;
    for (position, item) in items.iter().enumerate() {
        write!(printer, "{}", if position == 0 { "" } else { "," })?;
        item.print(printer)?;
    }
    write!(printer, "]")
}

impl<T: Attribute> Attribute for Vec<T> {
    fn print(&self, printer: &mut Printer) -> fmt::Result {
        print_list(self, printer)
    }

    fn parse(parser: &mut Parser) -> Parsed<Self> {
        parser.list(["[", "]"], T::parse)
    }
}

impl Attribute for Dims {
    fn print(&self, printer: &mut Printer) -> fmt::Result {
        print_list(self, printer)
    }

    fn parse(parser: &mut Parser) -> Parsed<Self> {
        Vec::parse(parser).map(Dims::from_vec)
    }
}

impl<T: Attribute> Attribute for Box<T> {
    fn print(&self, printer: &mut Printer) -> fmt::Result {
        T::print(self, printer)
    }

    fn parse(parser: &mut Parser) -> Parsed<Self> {
        T::parse(parser).map(Box::new)
    }
}

/// A field that is left out when it is `None`.
impl Attribute for Option<usize> {
    fn print(&self, printer: &mut Printer) -> fmt::Result {
        self.iter().try_for_each(|number| number.print(printer))
    }

    fn parse(parser: &mut Parser) -> Parsed<Self> {
        usize::parse(parser).map(Some)
    }
}

impl Attribute for TensorType {
    fn print(&self, printer: &mut Printer) -> fmt::Result {
        write!(printer, "{self}")
    }

    fn parse(parser: &mut Parser) -> Parsed<Self> {
        let start = *parser;
        let ty = TensorType { dtype: DType::parse(parser)?, shape: Dims::parse(parser)? };
        ty.check().map(|()| ty).map_err(|error| start.error(error))
    }
}

/// A donation: `parameter` or `parameter:output`.
impl Attribute for (usize, Option<usize>) {
    fn print(&self, printer: &mut Printer) -> fmt::Result {
        write!(printer, "{}", self.0)?;
        self.1.map_or(Ok(()), |output| write!(printer, ":{output}"))
    }

    fn parse(parser: &mut Parser) -> Parsed<Self> {
        Ok((usize::parse(parser)?, parser.eat(":").then(|| usize::parse(parser)).transpose()?))
    }
}

/// A graph, or a standard combiner such as `add:f32`.
impl Attribute for Region {
    fn print(&self, printer: &mut Printer) -> fmt::Result {
        if let Some(monoid) = Monoid::of(self) {
            let dtype = self.dtype(self.outputs[0]);
            if monoid.region(dtype).as_ref() == Ok(self) {
                return write!(printer, "{}:{dtype}", <&str>::from(monoid.op()));
            }
        }
        printer.graph(self)
    }

    fn parse(parser: &mut Parser) -> Parsed<Self> {
        let start = *parser;
        let name = parser.word();
        if name.is_empty() {
            return parser.graph().map(Arc::new);
        }
        let monoid = Monoid::iter().find(|monoid| <&str>::from(monoid.op()) == name);
        let monoid = monoid.ok_or_else(|| start.expected("a region"))?;
        parser.expect(":")?;
        monoid.region(DType::parse(parser)?).map_err(|error| start.error(error))
    }
}

/// Structs written as their fields with colons between them.
macro_rules! tuples {
    ($($ty:ident { $first:ident $(, $field:ident)* })*) => {$(
        impl Attribute for $ty {
            fn print(&self, printer: &mut Printer) -> fmt::Result {
                write!(printer, "{}", self.$first)?;
                $(write!(printer, ":{}", self.$field)?;)*
                Ok(())
            }

            fn parse(parser: &mut Parser) -> Parsed<Self> {
                let $first = Attribute::parse(parser)?;
                $(let $field = parser.expect(":").and_then(|()| Attribute::parse(parser))?;)*
                Ok(Self { $first $(, $field)* })
            }
        }
    )*};
}

tuples! {
    SliceAxis { start, limit, stride }
    PadAxis { low, high, interior }
    MeshAxis { stride, size }
}

macro_rules! optional {
    () => {
        None
    };
    ($default:expr) => {
        Some($default)
    };
}

macro_rules! print_fields {
    ($printer:ident, $($field:ident $(= $default:expr)?),*) => {
        $($field.print_field(stringify!($field), optional!($($default)?), $printer)?;)*
    };
}

macro_rules! parse_fields {
    ($parser:ident, $($field:ident $(= $default:expr)?),*) => {
        $(let $field = Attribute::parse_field(stringify!($field), optional!($($default)?), $parser)?;)*
    };
}

/// Structs written as `{ name=value ... }`.
macro_rules! records {
    ($($ty:ident { $($field:ident $(= $default:expr)?),* })*) => {$(
        impl Attribute for $ty {
            fn print(&self, printer: &mut Printer) -> fmt::Result {
                let Self { $($field),* } = self;
                write!(printer, "{{")?;
                print_fields!(printer, $($field $(= $default)?),*);
                write!(printer, " }}")
            }

            fn parse(parser: &mut Parser) -> Parsed<Self> {
                parser.expect("{")?;
                parse_fields!(parser, $($field $(= $default)?),*);
                parser.expect("}")?;
                Ok(Self { $($field),* })
            }
        }
    )*};
}

records! {
    WindowAxis {
        size = 1, stride = 1, pad_low = 0, pad_high = 0, base_dilation = 1, window_dilation = 1,
        reversed = false
    }
    IndexingAxes {
        window = Dims::new(), collapsed = Dims::new(), operand_batch = Dims::new(),
        indices_batch = Dims::new(), index_map, index_vector
    }
    ConvolutionAxes { batch, feature, spatial }
    Dot {
        lhs_batch = Dims::new(), rhs_batch = Dims::new(), lhs_contract, rhs_contract, dtype,
        precision = Precision::Default
    }
    Convolution {
        window, input, filter, output, feature_groups = 1, batch_groups = 1, dtype,
        precision = Precision::Default
    }
    StoredMatrix {
        rows, columns, offset = 0, origin = None, row_stride = 1, column_stride = None, below, above,
        structure = Structure::General, transposed = false, conjugate = false
    }
    BlasCall { routine, result, factors, right = false, alpha_is_one = false, beta_is_one = false }
    Blas { call, body }
}

/// Each row is an op's name, the op as both a pattern and an expression, and its fields in order.
macro_rules! ops {
    ($($name:literal [$($op:tt)*] $($field:ident $(= $default:expr)?),*;)*) => {
        pub fn print_attributes(op: &Op, printer: &mut Printer) -> fmt::Result {
            match op {
                $($($op)* => { print_fields!(printer, $($field $(= $default)?),*); })*
                Op::Parameter(_) | Op::Constant(_) | Op::Unary(_) | Op::Binary(_) => {}
            }
            Ok(())
        }

        /// Reads the attributes of the op with this name, if there is one.
        pub fn parse_op(name: &str, parser: &mut Parser) -> Parsed<Option<Op>> {
            Ok(match name {
                $($name => {
                    parse_fields!(parser, $($field $(= $default)?),*);
                    Some($($op)*)
                })*
                _ => name.parse().map(Op::Unary).or_else(|_| name.parse().map(Op::Binary)).ok(),
            })
        }
    };
}

ops! {
    "iota" [Op::Iota { ty, axis }] ty, axis;
    "fma" [Op::Fma];
    "compare" [Op::Compare(Comparison { direction, total_order })] direction, total_order = false;
    "select" [Op::Select];
    "convert" [Op::Convert(dtype)] dtype;
    "bitcast" [Op::Bitcast(dtype)] dtype;
    "reduce_precision" [Op::ReducePrecision { exponent_bits, mantissa_bits }]
        exponent_bits, mantissa_bits;
    "broadcast" [Op::Broadcast { shape, axes }] shape, axes = Dims::new();
    "reshape" [Op::Reshape(shape)] shape;
    "transpose" [Op::Transpose(permutation)] permutation;
    "reverse" [Op::Reverse(axes)] axes;
    "slice" [Op::Slice(ranges)] ranges;
    "pad" [Op::Pad(padding)] padding;
    "concatenate" [Op::Concatenate { axis }] axis;
    "dynamic_slice" [Op::DynamicSlice(shape)] shape;
    "dynamic_update_slice" [Op::DynamicUpdateSlice];
    "gather" [Op::Gather { axes, slice_sizes }] axes, slice_sizes;
    "scatter" [Op::Scatter { axes, unique, combiner }] axes, unique = false, combiner;
    "reduce" [Op::Reduce { axes, combiner }] axes, combiner;
    "reduce_window" [Op::ReduceWindow { window, combiner }] window, combiner;
    "select_and_scatter" [Op::SelectAndScatter { window, select, scatter }] window, select, scatter;
    "scan" [Op::Scan { axis, reverse, combiner }] axis, reverse = false, combiner;
    "dot" [Op::Dot(with)] with;
    "convolution" [Op::Convolution(with)] with;
    "while" [Op::While { condition, body }] condition, body;
    "case" [Op::Case { branches }] branches;
    "barrier" [Op::Barrier];
    "host_call" [Op::HostCall { channel, results }] channel, results = Vec::new();
    "all_gather" [Op::Exchange { exchange: Exchange::AllGather { groups }, purpose }]
        groups, purpose = 0;
    "all_to_all" [Op::Exchange { exchange: Exchange::AllToAll { groups }, purpose }]
        groups, purpose = 0;
    "permute" [Op::Exchange { exchange: Exchange::Permute { sources }, purpose }]
        sources, purpose = 0;
    "rank" [Op::Mesh(MeshOp::Rank)];
    "all_reduce" [Op::Mesh(MeshOp::AllReduce { groups, monoid })] groups, monoid;
    "constrain" [Op::Mesh(MeshOp::Constrain { split, open })] split, open = Dims::new();
    "enter" [Op::Mesh(MeshOp::Enter { split, manual })] split, manual;
    "leave" [Op::Mesh(MeshOp::Leave { split, manual })] split, manual;
    "sort" [Op::Sort { axis, comparator }] axis, comparator;
    "top_k" [Op::TopK { k }] k;
    "fft" [Op::Fft { kind, lengths }] kind, lengths;
    "random_bits" [Op::RandomBits { algorithm, ty }] algorithm, ty;
    "cholesky" [Op::Matrix(MatrixOp::Cholesky { lower })] lower;
    "triangular_solve"
        [Op::Matrix(MatrixOp::TriangularSolve { left, lower, unit_diagonal, transpose, conjugate })]
        left, lower, unit_diagonal = false, transpose = false, conjugate = false;
    "lu" [Op::Matrix(MatrixOp::Lu)];
    "qr" [Op::Matrix(MatrixOp::Qr)];
    "householder_product" [Op::Matrix(MatrixOp::HouseholderProduct)];
    "eigh" [Op::Matrix(MatrixOp::Eigh { lower })] lower;
    "eigvalsh" [Op::Matrix(MatrixOp::Eigvalsh { lower })] lower;
    "svd" [Op::Matrix(MatrixOp::Svd { vectors, full })] vectors, full = false;
    "eig" [Op::Matrix(MatrixOp::Eig { left, right })] left = false, right = false;
    "blas" [Op::Blas(with)] with;
}
