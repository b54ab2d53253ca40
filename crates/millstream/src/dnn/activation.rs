//! Activations and the softmax.

use std::f64::consts::{FRAC_1_SQRT_2, TAU};
use std::hash::{Hash, Hasher};

use millstream_graph::{Monoid, UnaryOp};

use super::{channels, same_shapes};
use crate::stream::Value;
use crate::{Float, Result, Stream, Tensor};

/// A function of each element. Each value of its number has a program of its own.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Activation {
    #[default]
    Identity,
    Relu,
    /// Clamps from zero to this. Six gives ReLU6.
    ClippedRelu(f64),
    /// With this slope below zero.
    LeakyRelu(f64),
    /// `alpha * (exp(x) - 1)` below zero.
    Elu(f64),
    /// Clamps from minus this to this.
    BandPass(f64),
    Sigmoid,
    Tanh,
    /// The exact form, with `erf`.
    Gelu,
    Silu,
}

impl Hash for Activation {
    fn hash<H: Hasher>(&self, state: &mut H) {
        std::mem::discriminant(self).hash(state);
        if let Self::ClippedRelu(number)
        | Self::LeakyRelu(number)
        | Self::Elu(number)
        | Self::BandPass(number) = self
        {
            number.to_bits().hash(state);
        }
    }
}

fn normal_distribution(x: Value) -> Value {
    (x * -FRAC_1_SQRT_2).unary(UnaryOp::Erfc) * 0.5
}

impl Activation {
    pub(crate) fn apply(self, x: Value) -> Value {
        match self {
            Self::Identity => x,
            Self::Relu => x.max(0),
            Self::ClippedRelu(most) => x.max(0).min(most),
            Self::LeakyRelu(slope) => x.only_if(x.gt(0), x * slope),
            Self::Elu(alpha) => x.only_if(x.gt(0), x.expm1() * alpha),
            Self::BandPass(most) => x.max(-most).min(most),
            Self::Sigmoid => x.unary(UnaryOp::Logistic),
            Self::Tanh => x.unary(UnaryOp::Tanh),
            Self::Gelu => x * normal_distribution(x),
            Self::Silu => x * x.unary(UnaryOp::Logistic),
        }
    }

    pub(super) fn backward<'a>(self, x: Value<'a>, dy: Value<'a>) -> Value<'a> {
        let sigmoid = Self::Sigmoid.apply(x);
        match self {
            Self::Identity => dy,
            Self::Relu => dy.only_if(x.gt(0), 0),
            Self::ClippedRelu(most) => dy.only_if(x.gt(0) & x.lt(most), 0),
            Self::LeakyRelu(slope) => dy.only_if(x.gt(0), dy * slope),
            Self::Elu(alpha) => dy.only_if(x.gt(0), dy * x.exp() * alpha),
            Self::BandPass(most) => dy.only_if(x.abs().lt(most), 0),
            Self::Sigmoid => dy * sigmoid * (-sigmoid + 1),
            Self::Tanh => dy * (-self.apply(x).abs_squared() + 1),
            Self::Gelu => dy * (normal_distribution(x) + x * (x * x * -0.5).exp() / TAU.sqrt()),
            Self::Silu => dy * sigmoid * (x * (-sigmoid + 1) + 1),
        }
    }
}

impl Stream {
    pub fn activate<T: Float>(
        &self,
        activation: Activation,
        x: &Tensor<T>,
        y: &Tensor<T>,
    ) -> Result<&Self> {
        let operands = [x.named("x"), y.named("y").written()];
        same_shapes("activate", &operands)?;
        self.layer("activate", activation, &operands, |trace, activation| {
            trace.write(1, activation.apply(trace.widened(0)))
        })
    }

    /// For the ReLUs with no negative slope, and for the band pass, `y` may stand in for `x`.
    pub fn activate_backward<T: Float>(
        &self,
        activation: Activation,
        x: &Tensor<T>,
        dy: &Tensor<T>,
        dx: &Tensor<T>,
    ) -> Result<&Self> {
        let operands = [x.named("x"), dy.named("dy"), dx.named("dx").written()];
        same_shapes("activate_backward", &operands)?;
        self.layer("activate_backward", activation, &operands, |trace, activation| {
            trace.write(2, activation.backward(trace.widened(0), trace.widened(1)));
        })
    }

    /// The softmax over the last axis.
    pub fn softmax<T: Float>(&self, x: &Tensor<T>, y: &Tensor<T>) -> Result<&Self> {
        let operands = [x.named("x"), y.named("y").written()];
        channels("softmax", &operands[0]).and_then(|_| same_shapes("softmax", &operands))?;
        self.layer("softmax", (), &operands, |trace, ()| {
            let (x, last) = (trace.widened(0), trace.shape(0).len() - 1);
            let weights = (x - x.reduce(Monoid::Max, &[last])).exp();
            trace.write(1, weights / weights.sum(last));
        })
    }

    pub fn softmax_backward<T: Float>(
        &self,
        y: &Tensor<T>,
        dy: &Tensor<T>,
        dx: &Tensor<T>,
    ) -> Result<&Self> {
        let operands = [y.named("y"), dy.named("dy"), dx.named("dx").written()];
        channels("softmax_backward", &operands[0])
            .and_then(|_| same_shapes("softmax_backward", &operands))?;
        self.layer("softmax_backward", (), &operands, |trace, ()| {
            let (y, dy) = (trace.widened(0), trace.widened(1));
            trace.write(2, y * (dy - (y * dy).sum(y.ty().rank() - 1)));
        })
    }
}
