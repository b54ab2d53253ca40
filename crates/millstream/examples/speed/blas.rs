//! The BLAS, call for call beside another library.

use std::time::{Duration, Instant};

use millstream::blas::Diagonal::Unit;
use millstream::blas::Triangle::Lower;
use millstream::blas::{Matrix, Side, Vector};
use millstream::{Array, Complex32, DeviceKind, Number, Real, Result, Stream};

use crate::peer::Peer;
use crate::{Outcome, time};

/// Small calls take turns among this many sets of operands, so that fusing them shares no work.
const SETS: usize = 32;
const SMALL_ELEMENTS: usize = 1 << 14;

type Calls<'a, T> = &'a dyn for<'s> Fn(&'s Stream, &[Array<T>; 3]) -> Result<&'s Stream>;

struct Comparison<'a> {
    stream: &'a Stream,
    peer: Peer,
    filters: &'a [String],
    /// The peer's time over ours, for each case of the group so far.
    ratios: Vec<f64>,
    group: &'static str,
}

impl Comparison<'_> {
    /// `theirs` has calls in the form of `Peer::prepare`, with `;` between them.
    fn case<T: Number>(&mut self, theirs: &str, lens: [usize; 3], ours: Calls<T>) -> Outcome {
        // A routine's name, its letters, and its sizes, which come before its first operand.
        let label = theirs
            .split(' ')
            .take_while(|word| !["one", "a", "b"].contains(word))
            .collect::<Vec<_>>()
            .join(" ");
        let label =
            if theirs.contains(';') { format!("{label} and four more calls") } else { label };
        if !self.filters.is_empty()
            && !self.filters.iter().any(|filter| label.contains(filter) || self.group == filter)
        {
            return Ok(());
        }
        // The first operand is small, so that repeated updates and solves stay in range.
        let mut random = fastrand::Rng::with_seed(1);
        let mut fill = |len, scale: f64| {
            (0..len)
                .map(|_| T::Real::nearest((random.f64() - 0.5) * scale).into())
                .collect::<Vec<T>>()
        };
        let contents = [fill(lens[0], 1e-6), fill(lens[1], 1.0), fill(lens[2], 1.0)];
        let sets = if lens.iter().all(|&len| len <= SMALL_ELEMENTS) { SETS } else { 1 };
        let (stream, mut arrays, mut calls) = (self.stream, Vec::new(), Vec::new());
        for _ in 0..sets {
            let [a, b, c] =
                contents.each_ref().map(|elements| Array::from_slice(stream.device(), elements));
            arrays.push([a?, b?, c?]);
            let [a, b, c] = contents.each_ref().map(|elements| self.peer.upload(elements));
            let [one, half] =
                [1.0, 0.5].map(|value| self.peer.upload(&[T::from(T::Real::nearest(value))]));
            let addresses = [a?, b?, c?, one?, half?];
            for text in theirs.split(';') {
                calls.push(self.peer.prepare(text, addresses)?);
            }
        }
        let is_recorded = self.group.starts_with("recorded");
        let record = || stream.record_commands(|stream| arrays.iter().try_fold(stream, ours));
        let commands = is_recorded.then(record).transpose()?;
        let own = time(|rounds| {
            for _ in 0..rounds {
                match &commands {
                    Some(commands) => stream.submit(commands, None)?,
                    None => arrays.iter().try_fold(stream, ours)?.flush(),
                };
            }
            Ok(stream.synchronize()?)
        })?;
        let other = time(|rounds| {
            (0..rounds).flat_map(|_| &calls).for_each(|call| _ = call.run());
            self.peer.synchronize()
        })?;
        let [own, other] = [own, other].map(|seconds| seconds * 1e6 / sets as f64);
        println!("{label:46}{own:11.2} µs{other:11.2} µs{:7.2}x", other / own);
        self.ratios.push(other / own);
        if stream.device().info().kind == DeviceKind::Cpu {
            // OpenBLAS's threads spin for a while.
            std::thread::sleep(Duration::from_millis(40));
        }
        self.peer.free()
    }

    fn start(&mut self, group: &'static str) {
        if !self.ratios.is_empty() {
            let mean =
                self.ratios.iter().map(|ratio| ratio.ln()).sum::<f64>() / self.ratios.len() as f64;
            println!("{}: geometric mean {:.2}x\n", self.group, mean.exp());
        }
        (self.group, self.ratios) = (group, Vec::new());
    }

    fn gemm<T: Number>(&mut self, letter: char, [m, n, k]: [usize; 3]) -> Outcome {
        let one = T::from(T::Real::nearest(1.0));
        self.case::<T>(
            &format!("{letter}gemm N N {m} {n} {k} one a {m} b {k} one c {m}"),
            [m * k, k * n, m * n],
            &|s, [a, b, c]| s.gemm(one, full(a, m, k), full(b, k, n), one, full(c, m, n)),
        )
    }

    fn level1(&mut self, n: usize) -> Outcome {
        let position = Array::zeros(self.stream.device(), 1)?;
        let mut case = |theirs: String, ours: Calls<f32>| self.case(&theirs, [n, n, 1], ours);
        case(format!("saxpy {n} one a 1 b 1"), &|s, [x, y, _]| s.axpy(1.0, x, y))?;
        case(format!("scopy {n} a 1 b 1"), &|s, [x, y, _]| s.copy(x, y))?;
        case(format!("sswap {n} a 1 b 1"), &|s, [x, y, _]| s.swap(x, y))?;
        case(format!("sdot {n} a 1 b 1 +c"), &|s, [x, y, to]| s.dot(x, y, to))?;
        case(format!("sasum {n} b 1 +c"), &|s, [_, y, to]| s.asum(y, to))?;
        case(format!("snrm2 {n} b 1 +c"), &|s, [_, y, to]| s.nrm2(y, to))?;
        case(format!("isamax {n} b 1 +c"), &|s, [_, y, _]| s.iamax(y, &position))
    }

    /// Updates and a dot product, as in a step of an iterative solver.
    fn chain(&mut self, n: usize) -> Outcome {
        let sum = Array::zeros(self.stream.device(), 1)?;
        let theirs = format!(
            "saxpy {n} one a 1 b 1;saxpy {n} one a 1 c 1;sscal {n} half c 1;saxpy {n} one b 1 c 1;sdot {n} a 1 c 1 +b"
        );
        self.case::<f32>(&theirs, [n; 3], &|s, [a, b, c]| {
            s.axpy(1.0, a, b)?.axpy(1.0, a, c)?.scal(0.5, c)?.axpy(1.0, b, c)?.dot(a, c, &sum)
        })
    }

    fn level2(&mut self, n: usize) -> Outcome {
        let (packed, band) = (n * (n + 1) / 2, 16);
        let mut case =
            |theirs: String, len, ours: Calls<f32>| self.case(&theirs, [len, n, n], ours);
        case(format!("sgemv N {n} {n} one a {n} b 1 one c 1"), n * n, &|s, [a, x, y]| {
            s.gemv(1.0, full(a, n, n), x, 1.0, y)
        })?;
        case(format!("sgemv T {n} {n} one a {n} b 1 one c 1"), n * n, &|s, [a, x, y]| {
            s.gemv(1.0, full(a, n, n).transpose(), x, 1.0, y)
        })?;
        case(format!("sger {n} {n} one b 1 c 1 a {n}"), n * n, &|s, [a, x, y]| {
            s.ger(1.0, x, y, full(a, n, n))
        })?;
        case(format!("ssymv L {n} one a {n} b 1 one c 1"), n * n, &|s, [a, x, y]| {
            s.gemv(1.0, full(a, n, n).symmetric(Lower), x, 1.0, y)
        })?;
        case(format!("ssyr L {n} one b 1 a {n}"), n * n, &|s, [a, x, _]| {
            s.syr(1.0, x, full(a, n, n).symmetric(Lower))
        })?;
        case(format!("strmv L N U {n} a {n} b 1"), n * n, &|s, [a, x, _]| {
            s.trmv(full(a, n, n).triangular(Lower, Unit), x)
        })?;
        case(format!("strsv L N U {n} a {n} b 1"), n * n, &|s, [a, x, _]| {
            s.trsv(full(a, n, n).triangular(Lower, Unit), x)
        })?;
        case(format!("sspmv L {n} one a b 1 one c 1"), packed, &|s, [a, x, y]| {
            s.gemv(1.0, Matrix::packed(a, n, Lower).symmetric(Lower), x, 1.0, y)
        })?;
        case(format!("sspr L {n} one b 1 a"), packed, &|s, [a, x, _]| {
            s.syr(1.0, x, Matrix::packed(a, n, Lower).symmetric(Lower))
        })?;
        case(format!("stpsv L N U {n} a b 1"), packed, &|s, [a, x, _]| {
            s.trsv(Matrix::packed(a, n, Lower).triangular(Lower, Unit), x)
        })?;
        let (wide, half) = (2 * band + 1, band + 1);
        case(
            format!("sgbmv N {n} {n} {band} {band} one a {wide} b 1 one c 1"),
            n * wide,
            &|s, [a, x, y]| s.gemv(1.0, Matrix::banded(a, [n; 2], [band; 2], wide), x, 1.0, y),
        )?;
        case(format!("ssbmv L {n} {band} one a {half} b 1 one c 1"), n * half, &|s, [a, x, y]| {
            s.gemv(1.0, Matrix::banded(a, [n; 2], [band, 0], half).symmetric(Lower), x, 1.0, y)
        })?;
        case(format!("stbsv L N U {n} {band} a {half} b 1"), n * half, &|s, [a, x, _]| {
            s.trsv(Matrix::banded(a, [n; 2], [band, 0], half).triangular(Lower, Unit), x)
        })
    }

    fn level3(&mut self, n: usize) -> Outcome {
        let mut case = |theirs: String, ours: Calls<f32>| self.case(&theirs, [n * n; 3], ours);
        case(format!("ssymm L L {n} {n} one a {n} b {n} one c {n}"), &|s, [a, b, c]| {
            s.gemm(1.0, full(a, n, n).symmetric(Lower), full(b, n, n), 1.0, full(c, n, n))
        })?;
        case(format!("ssyrk L N {n} {n} one a {n} one c {n}"), &|s, [a, _, c]| {
            s.syrk(1.0, full(a, n, n), 1.0, full(c, n, n).symmetric(Lower))
        })?;
        case(format!("ssyr2k L N {n} {n} one a {n} b {n} one c {n}"), &|s, [a, b, c]| {
            s.syr2k(1.0, full(a, n, n), full(b, n, n), 1.0, full(c, n, n).symmetric(Lower))
        })?;
        case(format!("strmm L L N U {n} {n} one a {n} b {n} +b +{n}"), &|s, [a, b, _]| {
            s.trmm(Side::Left, 1.0, full(a, n, n).triangular(Lower, Unit), full(b, n, n))
        })?;
        case(format!("strsm L L N U {n} {n} one a {n} b {n}"), &|s, [a, b, _]| {
            s.trsm(Side::Left, 1.0, full(a, n, n).triangular(Lower, Unit), full(b, n, n))
        })
    }
}

fn full<T: Number>(array: &Array<T>, rows: usize, columns: usize) -> Matrix<'_, T> {
    Matrix::column_major(array, rows, columns)
}

/// The caller's time for one call, with its share of starting the calls that were held back.
fn enqueue_time(stream: &Stream) -> Outcome<Duration> {
    const CALLS: u32 = 512;
    let (x, y) = (Array::<f32>::zeros(stream.device(), 16)?, Array::zeros(stream.device(), 16)?);
    let trial = |_| -> Outcome<Duration> {
        let start = Instant::now();
        (0..CALLS).try_fold(stream, |stream, _| stream.axpy(2.0, Vector::from(&x), &y))?;
        let took = start.elapsed() / CALLS;
        stream.synchronize()?;
        Ok(took)
    };
    (0..20).map(trial).try_fold(Duration::MAX, |best, took| Ok(best.min(took?)))
}

pub fn compare(stream: &Stream, library: &str, filters: &[String]) -> Outcome {
    println!(
        "{}, where a call enqueues in {:?}",
        stream.device().info().description,
        enqueue_time(stream)?
    );
    println!("{:46}{:>14}{:>14}{:>8}", "", "millstream", "the library", "speed");
    let mut all = Comparison {
        stream,
        peer: Peer::open(library)?,
        filters,
        ratios: Vec::new(),
        group: "large",
    };
    let n = if stream.device().info().kind == DeviceKind::Cpu { 1024 } else { 4096 };
    [[n / 2; 3], [n; 3], [4 * n, 32, n], [32, 4 * n, n], [n, n, 32], [64, 64, 16 * n]]
        .into_iter()
        .try_for_each(|sizes| all.gemm::<f32>('s', sizes))?;
    all.gemm::<f64>('d', [n; 3])?;
    all.gemm::<Complex32>('c', [n / 2; 3])?;
    for group in ["small", "recorded small"] {
        all.start(group);
        [[4; 3], [8; 3], [16; 3], [32; 3], [64; 3], [128; 3], [23, 5, 37], [100, 8, 100]]
            .into_iter()
            .try_for_each(|sizes| all.gemm::<f32>('s', sizes))?;
    }
    all.start("chains");
    [1 << 12, 1 << 17, n * n * 4].into_iter().try_for_each(|len| all.chain(len))?;
    all.start("recorded chains");
    all.chain(1 << 12)?;
    all.start("level1");
    all.level1(n * n)?;
    all.start("level2");
    all.level2(2 * n)?;
    all.start("level3");
    all.level3(n)?;
    all.start("");
    Ok(())
}
