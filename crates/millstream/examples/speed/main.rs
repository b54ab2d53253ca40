//! Times the stream API on the default device.
//!
//!     speed blas LIBRARY [FILTER...]   beside OpenBLAS or cuBLAS, whichever file LIBRARY is
//!     speed layers CASE...             for bench/layers.py, which times PyTorch beside it

mod blas;
mod layers;
mod peer;

use std::time::{Duration, Instant};

use millstream::{Stream, default_device};

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

/// Enough rounds for a stream to have specialised and fused what it is going to.
const WARM_ROUNDS: usize = 24;
const WARM_TIME: Duration = Duration::from_millis(150);
const TRIAL_TIME: Duration = Duration::from_millis(8);
const TRIALS: usize = 5;

/// The seconds that a round takes, in the best trial. `rounds` runs that many, and waits for them.
fn time(mut rounds: impl FnMut(usize) -> Outcome) -> Outcome<f64> {
    let mut timed = |count: usize| {
        let start = Instant::now();
        rounds(count).map(|()| start.elapsed())
    };
    timed(1)?;
    let (mut spent, mut shortest) = (Duration::ZERO, Duration::MAX);
    for round in 0..WARM_ROUNDS {
        let took = timed(1)?;
        (spent, shortest) = (spent + took, shortest.min(took));
        if round >= 4 && spent > WARM_TIME && shortest > TRIAL_TIME {
            break;
        }
    }
    let count = TRIAL_TIME.div_duration_f64(shortest).ceil() as usize;
    let best =
        (0..TRIALS).try_fold(Duration::MAX, |best, _| timed(count).map(|took| best.min(took)))?;
    Ok(best.as_secs_f64() / count as f64)
}

fn main() -> Outcome {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let stream = Stream::new(&default_device()?)?;
    match &arguments[..] {
        [mode, library, filters @ ..] if mode == "blas" => blas::compare(&stream, library, filters),
        [mode, cases @ ..] if mode == "layers" => {
            cases.iter().try_for_each(|case| layers::report(&stream, case))
        }
        _ => Err("usage: speed blas LIBRARY [FILTER...], or speed layers CASE...".into()),
    }
}
