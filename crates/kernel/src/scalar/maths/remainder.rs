//! The exact remainder of a truncating float division, as C's `fmod` gives it.

use super::{Value, normalize};

pub fn remainder<'a>(x: Value<'a>, y: Value<'a>) -> Value<'a> {
    let is_defined = x.is_finite() & y.abs().gt(0.0);
    let needs_division = is_defined & y.is_finite();
    let dividend = x.number(0.0).unless(needs_division, x.abs());
    let divisor = x.number(1.0).unless(needs_division, y.abs());
    let [rest, _] = Value::iterate(
        [dividend, divisor],
        |[rest, divisor]| rest.ge(divisor),
        |[rest, divisor]| [shorten(rest, divisor), divisor],
    );
    x.number(f64::NAN).unless(is_defined, x).unless(needs_division, rest.with_sign_of(x))
}

/// Takes away a multiple of the divisor. It is first scaled up by a power of two, as far as is
/// needed for a float to hold the quotient exactly, so one step usually finishes.
fn shorten<'a>(rest: Value<'a>, divisor: Value<'a>) -> Value<'a> {
    let fraction = normalize(divisor).1.bits() & ((1 << rest.mantissa_bits()) - 1);
    let significand = (fraction | rest.number(1.0).bits()).bitcast(rest.scalar());
    let scaled = significand * (rest.binade() * 2f64.powi(3 - rest.mantissa_bits() as i32));
    let step = divisor.unless(scaled.gt(divisor), scaled);
    let nearest = (-(rest / step).round()).fma(step, rest);
    nearest.unless(nearest.lt(0.0), nearest + step)
}
