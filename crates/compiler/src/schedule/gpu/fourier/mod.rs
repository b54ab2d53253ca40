//! Complex Fourier transforms by Stockham's method, which needs no pass to reorder.
//!
//! A length is split twice. Its large factors are passes over memory, as few as shared memory allows.
//! A pass's own factors are stages, each of butterflies in registers. After any pass or stage whose
//! radices so far multiply to `n`, each run of `n` points is a finished transform of that length.
//!
//! A line's result does not depend on the others. Lengths with a large prime factor, and real
//! signals, are left to `composites/fft.rs`, which brings them here in other forms.

mod butterfly;
mod pass;

use millstream_graph::{DType, FftKind, Op, TensorType};
use millstream_kernel::scalar;

use self::pass::Pass;
use super::part::{Launch, Part};
use crate::nest::{BufferId, Nest};
use crate::schedule::Context;
use crate::target::Gpu;

/// A butterfly of a prime radix takes time as its square, and its points must fit in registers.
const LARGEST_PRIME: i64 = 31;
/// Shorter transforms are a single product, which fuses with its neighbours.
const LEAST_POINTS: usize = 33;
/// Positions, and eight times a twiddle's exponent, must fit in an i32.
const MOST_ELEMENTS: usize = 1 << 29;
const MOST_LENGTH: usize = 1 << 27;

pub struct Fourier {
    passes: Vec<Pass>,
    bytes: usize,
}

impl Fourier {
    pub fn new(op: &Op, inputs: &[&TensorType], gpu: &Gpu) -> Option<Self> {
        let (Op::Fft { kind: kind @ (FftKind::Forward | FftKind::Inverse), lengths }, [input]) =
            (op, inputs)
        else {
            return None;
        };
        let points: usize = lengths.iter().product();
        let suits = matches!(input.dtype, DType::C64 | DType::C128)
            && (1..=MOST_ELEMENTS).contains(&input.elements())
            && points >= LEAST_POINTS
            && lengths.iter().all(|&length| length <= MOST_LENGTH);
        suits.then_some(())?;
        let (element, mut passes, mut inner) = (scalar::storage(input.dtype.real()), Vec::new(), 1);
        for length in lengths.iter().rev().map(|&length| length as i64) {
            let [along, across] = Pass::longest(element, gpu);
            let mut finished = 1;
            for radix in
                factors(length, if inner == 1 && length <= along { along } else { across })?
            {
                passes.push(
                    Pass {
                        element,
                        buffers: [BufferId(0), BufferId(1)],
                        is_inverse: *kind == FftKind::Inverse,
                        scale: None,
                        lines: input.elements() as i64 / radix,
                        length: radix,
                        finished,
                        inner,
                        stride: length / radix * inner,
                        width: 1,
                        threads: 1,
                        nothing: Nest::default(),
                    }
                    .widened(gpu),
                );
                finished *= radix;
            }
            inner *= length;
        }
        passes.last_mut()?.scale = (*kind == FftKind::Inverse).then_some(1.0 / points as f64);
        Some(Self { passes, bytes: input.bytes() })
    }

    /// The passes take turns between a temporary and the result.
    pub fn plan(self, context: &mut Context) -> Vec<Launch> {
        let (count, result) = (self.passes.len(), BufferId(1));
        let (spare, mut from) =
            (if count > 1 { context.temporary(self.bytes) } else { result }, BufferId(0));
        let launches = self.passes.into_iter().enumerate().map(|(position, pass)| {
            let to = if (count - position) % 2 == 1 { result } else { spare };
            let buffers = [std::mem::replace(&mut from, to), to];
            vec![Box::new(Pass { buffers, ..pass }) as Box<dyn Part>]
        });
        launches.collect()
    }
}

/// Splits a length into few and even factors, the largest first. Only a prime may be above `limit`.
fn factors(length: i64, limit: i64) -> Option<Vec<i64>> {
    let (mut primes, mut rest) = (Vec::new(), length);
    for divisor in 2..=LARGEST_PRIME {
        while rest % divisor == 0 {
            primes.push(divisor);
            rest /= divisor;
        }
    }
    (rest == 1).then_some(())?;
    (primes.len().min(1)..=primes.len()).find_map(|count| {
        let mut factors = vec![1; count];
        for prime in primes.iter().rev() {
            *factors.iter_mut().min()? *= prime;
        }
        factors.sort_unstable_by(|a, b| b.cmp(a));
        factors.iter().all(|factor| *factor <= limit || primes.contains(factor)).then_some(factors)
    })
}
