//! The standard combiners of reductions, scans and scatters.

use std::sync::Arc;

use num_complex::Complex64;
use strum::IntoEnumIterator;

use crate::{BinaryOp, DType, Graph, Literal, Op, Region, Result, Specials, TensorType};

/// An associative and commutative binary op with an identity.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    strum::EnumIter,
    strum::IntoStaticStr,
    strum::EnumString,
)]
#[strum(serialize_all = "snake_case")]
pub enum Monoid {
    Add,
    Multiply,
    Max,
    Min,
    And,
    Or,
    Xor,
}

impl Monoid {
    pub fn op(self) -> BinaryOp {
        match self {
            Self::Add => BinaryOp::Add,
            Self::Multiply => BinaryOp::Multiply,
            Self::Max => BinaryOp::Maximum,
            Self::Min => BinaryOp::Minimum,
            Self::And => BinaryOp::And,
            Self::Or => BinaryOp::Or,
            Self::Xor => BinaryOp::Xor,
        }
    }

    /// The monoid whose op a region applies to its two parameters, in either order.
    pub fn of(region: &Graph) -> Option<Self> {
        let (&[a, b], &[output]) = (region.parameters(), &region.outputs[..]) else { return None };
        let node = region.node(output.node);
        let monoid = Self::iter().find(|monoid| node.op == Op::Binary(monoid.op()))?;
        (node.inputs[..] == [a, b] || node.inputs[..] == [b, a]).then_some(monoid)
    }

    /// The scalar that leaves others unchanged. For sums it is positive zero, as frameworks have it.
    pub fn identity(self, dtype: DType) -> Literal {
        let extreme = |sign: f64| match dtype.float_format() {
            Some(format) if !format.signed && sign < 0.0 => {
                Literal::scalar(dtype, format.decode(0))
            }
            Some(format) if format.specials != Specials::Ieee => {
                Literal::scalar(dtype, sign * format.max())
            }
            None if dtype == DType::Bool => Literal::scalar(dtype, sign > 0.0),
            _ => Literal::scalar(dtype, Complex64::new(sign, sign) * f64::INFINITY),
        };
        match self {
            Self::Add | Self::Or | Self::Xor => Literal::scalar(dtype, 0),
            Self::Multiply => Literal::scalar(dtype, 1),
            Self::And => Literal::scalar(dtype, -1),
            Self::Max => extreme(-1.0),
            Self::Min => extreme(1.0),
        }
    }

    /// A combiner for scalars of this type.
    pub fn region(self, dtype: DType) -> Result<Region> {
        let mut region = Graph::new();
        let [a, b] = [(); 2].map(|()| region.parameter(TensorType::scalar(dtype)));
        region.outputs = vec![region.binary(self.op(), a, b)?];
        Ok(Arc::new(region))
    }
}
