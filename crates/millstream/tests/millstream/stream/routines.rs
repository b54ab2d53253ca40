//! The BLAS calls that a device's library takes whole, in each orientation.

use itertools::{Itertools, iproduct};
use millstream::blas::{Diagonal, Matrix, Side, Triangle, Vector};
use millstream::{Array, Complex64, DeviceKind, Number, Stream};

use super::{array, assert_close, exactly, streams};

trait Tested: Number {
    const TOLERANCE: f64;
    const OF: fn(Complex64) -> Self;
    const TO: fn(Self) -> Complex64;
}

impl Tested for f32 {
    const TOLERANCE: f64 = 1e-4;
    const OF: fn(Complex64) -> Self = |value| value.re as f32;
    const TO: fn(Self) -> Complex64 = |value| f64::from(value).into();
}

impl Tested for Complex64 {
    const TOLERANCE: f64 = 1e-11;
    const OF: fn(Complex64) -> Self = |value| value;
    const TO: fn(Self) -> Complex64 = |value| value;
}

/// A matrix on the host, by rows.
#[derive(Clone)]
struct Dense(Vec<Vec<Complex64>>);

impl Dense {
    fn new([rows, columns]: [usize; 2], element: impl Fn(usize, usize) -> Complex64) -> Self {
        Self((0..rows).map(|i| (0..columns).map(|j| element(i, j)).collect()).collect())
    }

    fn shape(&self) -> [usize; 2] {
        [self.0.len(), self.0[0].len()]
    }

    /// Transposed and conjugated as `turned` does it.
    fn turned(&self, (transposed, conjugate): (bool, bool)) -> Self {
        let [rows, columns] = self.shape();
        Self::new(if transposed { [columns, rows] } else { [rows, columns] }, |i, j| {
            let element = if transposed { self.0[j][i] } else { self.0[i][j] };
            if conjugate { element.conj() } else { element }
        })
    }

    fn times(&self, other: &Self) -> Self {
        Self::new([self.shape()[0], other.shape()[1]], |i, j| {
            self.0[i].iter().zip(&other.0).map(|(own, row)| own * row[j]).sum()
        })
    }

    fn mixed(&self, alpha: Complex64, other: &Self, beta: Complex64) -> Self {
        Self::new(self.shape(), |i, j| alpha * self.0[i][j] + beta * other.0[i][j])
    }

    #[track_caller]
    fn assert_is<T: Tested>(&self, wanted: &Self, what: &str) {
        let parts = |it: &Self| it.0.concat().iter().flat_map(|z| [z.re, z.im]).collect_vec();
        assert_close(what, &parts(self), &parts(wanted), T::TOLERANCE);
    }
}

fn turned<T: Tested>(
    matrix: Matrix<'_, T>,
    (transposed, conjugate): (bool, bool),
) -> Matrix<'_, T> {
    let matrix = if transposed { matrix.transpose() } else { matrix };
    if conjugate { matrix.conjugate() } else { matrix }
}

const TURNS: [(bool, bool); 4] = [(false, false), (true, false), (true, true), (false, true)];
const ONE: Complex64 = Complex64::ONE;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kept {
    Full,
    Banded,
    Packed,
    /// One column, from the end of its array to the start.
    Backward,
}

/// A random matrix in an array that has NaNs wherever nothing is stored.
struct Stored<T> {
    shape: [usize; 2],
    band: [usize; 2],
    kept: Kept,
    array: Array<T>,
}

impl<T: Tested> Stored<T> {
    fn new(stream: &Stream, shape: [usize; 2], band: [usize; 2], kept: Kept) -> Self {
        let mut this = Self { shape, band, kept, array: array(stream, &[]) };
        let mut elements = vec![T::OF(f64::NAN.into()); (2 * shape[0] + 1) * shape[1]];
        let mut random = fastrand::Rng::with_seed((shape[0] + 7 * shape[1] + kept as usize) as u64);
        for (i, j) in iproduct!(0..shape[0], 0..shape[1]) {
            let value = Complex64::new(random.f64() - 0.5, random.f64() - 0.5);
            let value = if i == j { value + 2.0 } else { value / (shape[1] as f64).sqrt() };
            this.place(i, j).into_iter().for_each(|place| elements[place] = T::OF(value));
        }
        this.array = array(stream, &elements);
        this
    }

    fn whole(stream: &Stream, shape: [usize; 2]) -> Self {
        Self::new(stream, shape, shape, if shape[1] == 1 { Kept::Backward } else { Kept::Full })
    }

    fn triangle(&self) -> Triangle {
        if self.band[0] == 0 { Triangle::Upper } else { Triangle::Lower }
    }

    /// The reference BLAS's formulas.
    fn place(&self, i: usize, j: usize) -> Option<usize> {
        let ([rows, _], [below, above]) = (self.shape, self.band);
        (i <= j + below && j <= i + above).then(|| match self.kept {
            Kept::Full => i + j * (rows + 1),
            Kept::Banded => above + i - j + j * (below + above + 2),
            Kept::Packed if below == 0 => i + j * (j + 1) / 2,
            Kept::Packed => i + j * (2 * rows - j - 1) / 2,
            Kept::Backward => 2 * (rows - 1 - i),
        })
    }

    fn matrix(&self) -> Matrix<'_, T> {
        let Self { shape, band, ref array, .. } = *self;
        match self.kept {
            Kept::Full => Matrix::with_leading(array, shape[0], shape[1], shape[0] + 1),
            Kept::Banded => Matrix::banded(array, shape, band, band[0] + band[1] + 2),
            Kept::Packed => Matrix::packed(array, shape[0], self.triangle()),
            Kept::Backward => Vector::new(array, shape[0], -2).column(),
        }
    }

    /// What is stored now, with zeros for the rest.
    fn dense(&self) -> Dense {
        let elements = self.array.to_vec().unwrap();
        Dense::new(self.shape, |i, j| self.place(i, j).map_or(0.0.into(), |at| T::TO(elements[at])))
    }

    fn mirrored(&self) -> Dense {
        let Dense(own) = self.dense();
        let element = |i: usize, j: usize| own[i][j] + own[j][i].conj();
        Dense::new(self.shape, |i, j| element(i, j) / if i == j { 2.0 } else { 1.0 })
    }
}

/// Each check has operands with this many columns beside its matrix.
struct Checks<'a, T> {
    stream: &'a Stream,
    columns: usize,
    alpha: T,
}

impl<T: Tested> Checks<'_, T> {
    fn what(&self, call: &str, a: &Stored<T>, turn: (bool, bool)) -> String {
        let device = &self.stream.device().info().name;
        format!(
            "{call} {:?} {:?} {:?} {turn:?} by {} on {device}",
            a.kept, a.shape, a.band, self.columns
        )
    }

    fn product(&self, a: &Stored<T>, matrix: Matrix<T>, dense: &Dense) {
        for (turn, beta) in
            TURNS.into_iter().zip([self.alpha, T::OF(0.0.into())].into_iter().cycle())
        {
            let dense = dense.turned(turn);
            let [c, b] = dense.shape().map(|rows| Stored::whole(self.stream, [rows, self.columns]));
            let wanted = dense.times(&b.dense()).mixed(T::TO(self.alpha), &c.dense(), T::TO(beta));
            exactly(self.stream, |s| {
                s.gemm(self.alpha, turned(matrix, turn), b.matrix(), beta, c.matrix())
            });
            c.dense().assert_is::<T>(&wanted, &self.what("gemm", a, turn));
        }
    }

    fn triangular(&self, a: &Stored<T>) {
        for (turn, diagonal) in TURNS.into_iter().zip([Diagonal::Stored, Diagonal::Unit].repeat(2))
        {
            let (Dense(own), is_unit) = (a.dense(), diagonal == Diagonal::Unit);
            let dense = Dense::new(a.shape, |i, j| if i == j && is_unit { ONE } else { own[i][j] });
            let matrix = turned(a.matrix().triangular(a.triangle(), diagonal), turn);
            let (side, shape, alpha) = match self.columns {
                1 => (Side::Left, [a.shape[0], 1], T::OF(ONE)),
                many if is_unit => (Side::Right, [many, a.shape[0]], self.alpha),
                many => (Side::Left, [a.shape[0], many], self.alpha),
            };
            let (b, dense) = (Stored::whole(self.stream, shape), dense.turned(turn));
            let given = b.dense();
            let wanted = if side == Side::Left { dense.times(&given) } else { given.times(&dense) };
            let scaled = |it: &Dense, by| it.mixed(by, it, 0.0.into());
            exactly(self.stream, |s| s.trmm(side, alpha, matrix, b.matrix()));
            b.dense().assert_is::<T>(&scaled(&wanted, T::TO(alpha)), &self.what("trmm", a, turn));
            exactly(self.stream, |s| s.trsm(side, alpha, matrix, b.matrix()));
            let wanted = scaled(&given, T::TO(alpha).powi(2));
            b.dense().assert_is::<T>(&wanted, &self.what("trsm", a, turn));
        }
    }

    fn update(&self, c: &Stored<T>) {
        let (shape, one, alpha) = ([c.shape[0], self.columns], T::OF(ONE), T::TO(self.alpha));
        let x = Stored::whole(self.stream, shape);
        let y = Stored::new(self.stream, shape, shape, Kept::Full);
        let adjoint = |it: &Stored<T>| it.dense().turned((true, true));
        let [xx, xy, yx] =
            [(&x, &x), (&x, &y), (&y, &x)].map(|(a, b)| a.dense().times(&adjoint(b)));
        let added = xy.mixed(alpha, &yx, alpha.conj()).mixed(ONE, &xx, ONE);
        for turn in &TURNS[..3] {
            let matrix = turned(c.matrix().hermitian(c.triangle()), *turn);
            let Dense(all) = c.mirrored().mixed(ONE, &added.turned(*turn), ONE);
            exactly(self.stream, |s| {
                s.syrk(one, x.matrix(), one, matrix)?.syr2k(
                    self.alpha,
                    x.matrix(),
                    y.matrix(),
                    one,
                    matrix,
                )
            });
            let wanted =
                Dense::new(c.shape, |i, j| c.place(i, j).map_or(0.0.into(), |_| all[i][j]));
            c.dense().assert_is::<T>(&wanted, &self.what("syrk and syr2k", c, *turn));
        }
    }
}

fn check<T: Tested>(stream: &Stream, side: usize, columns: usize, halves: &[(Kept, usize)]) {
    let checks = Checks { stream, columns, alpha: T::OF(Complex64::new(0.5, -1.0)) };
    let general = match columns {
        1 => Stored::new(stream, [side, side + 9], [3, 70], Kept::Banded),
        _ => Stored::whole(stream, [side, side + 9]),
    };
    checks.product(&general, general.matrix(), &general.dense());
    for (&(kept, width), is_lower) in iproduct!(halves, [true, false]) {
        let a =
            Stored::new(stream, [side; 2], if is_lower { [width, 0] } else { [0, width] }, kept);
        checks.product(&a, a.matrix().hermitian(a.triangle()), &a.mirrored());
        checks.triangular(&a);
        checks.update(&a);
    }
}

#[test]
fn libraries_take_each_storage_in_each_orientation() {
    for stream in streams() {
        let (side, columns): (_, &[usize]) = match stream.device().info().kind {
            DeviceKind::Cpu => (270, &[1]),
            DeviceKind::Cuda => (1030, &[1, 12]),
            _ => continue,
        };
        let halves =
            [(Kept::Full, side), (Kept::Packed, side), (Kept::Banded, 5), (Kept::Banded, 130)];
        for &columns in columns {
            let halves = &halves[..if columns == 1 { 4 } else { 1 }];
            check::<f32>(&stream, side, columns, halves);
            check::<Complex64>(&stream, side, columns, halves);
        }
    }
}
