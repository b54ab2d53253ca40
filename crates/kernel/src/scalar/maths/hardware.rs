//! Functions built on a GPU's own approximations, for kernels that are allowed them.

use std::f64::consts::{LN_2, LOG2_E};

use millstream_graph::{DType, UnaryOp};

use super::Value;
use super::error_function::erfc_from_gaussian;
use crate::{Binary, Unary};

/// `None` where the portable formula is as good. Results that are then rounded to a narrow type
/// take shorter ways, whose errors that rounding hides.
pub fn fast_unary(op: UnaryOp, dtype: DType, x: Value) -> Option<Value> {
    let exp = if dtype == DType::F32 { exp } else { rough_exp };
    x.has_fast_functions().then_some(())?;
    Some(match op {
        UnaryOp::Exp2 => x.unary(Unary::FastExp2),
        UnaryOp::Exp => exp(x),
        UnaryOp::Rsqrt => x.unary(Unary::FastRsqrt),
        UnaryOp::Logistic => (exp(-x) + 1.0).unary(Unary::FastReciprocal),
        UnaryOp::Erfc if dtype != DType::F32 => erfc_from_gaussian(x, rough_exp(-(x * x))),
        _ => return None,
    })
}

/// A quotient that is to be rounded to 16 bits. The true one is never near enough to a tie for the
/// reciprocal's error to show.
pub fn fast_quotient<'a>(dtype: DType, x: Value<'a>, y: Value<'a>) -> Option<Value<'a>> {
    (dtype.bits() == 16 && y.has_fast_functions()).then_some(())?;
    if dtype == DType::F16 || x.is_one() {
        return Some(x * y.unary(Unary::FastReciprocal));
    }
    // The reciprocal takes and gives no subnormals.
    let scale = y.number(1.0).unless(y.abs().gt(2f64.powi(100)), 2f64.powi(-32));
    let scale = scale.unless(y.abs().lt(2f64.powi(-100)), 2f64.powi(32));
    Some(x * scale * (y * scale).unary(Unary::FastReciprocal))
}

fn rough_exp(x: Value) -> Value {
    (x * LOG2_E).unary(Unary::FastExp2)
}

/// Corrects for what rounding the exponent lost.
fn exp(x: Value) -> Value {
    let high = f64::from(LOG2_E as f32);
    let x = x.binary(Binary::Maximum, -100.0).binary(Binary::Minimum, 100.0);
    let exponent = x * high;
    let lost = x.fma(LOG2_E - high, x.fma(high, -exponent));
    exponent.unary(Unary::FastExp2) * lost.fma(LN_2, 1.0)
}

/// A quotient of finite numbers, with a divisor far from both ends of the range.
pub(super) fn ratio<'a>(dividend: Value<'a>, divisor: Value<'a>) -> Value<'a> {
    if !divisor.has_fast_functions() {
        return dividend / divisor;
    }
    let reciprocal = divisor.unary(Unary::FastReciprocal);
    let estimate = dividend * reciprocal;
    // Subtracting the excess, not adding the shortfall, keeps the sign of a zero.
    estimate.fma(divisor, -dividend).fma(-reciprocal, estimate)
}
