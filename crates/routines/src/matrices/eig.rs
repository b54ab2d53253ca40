//! General eigenproblems.

use bytemuck::cast_slice_mut;
use faer::dyn_stack::{MemStack, StackReq};
use faer::linalg::evd::{self, ComputeEigenvectors};
use faer::traits::RealField;
use faer::{Mat, Par};
use num_complex::{Complex, Complex64};

use super::Workspace;
use super::number::Number;
use super::spectral::{if_wanted, normalise};

/// Balancing nearly always settles sooner.
const BALANCING_SWEEPS: usize = 8;

pub fn scratch<T: Number>(size: usize, wanted: [bool; 2]) -> StackReq {
    let [left, right] = wanted
        .map(|wanted| if wanted { ComputeEigenvectors::Yes } else { ComputeEigenvectors::No });
    evd::evd_scratch::<T>(size, left, right, Par::Seq, Default::default())
}

pub fn of_real<T: Number + RealField>(
    work: &mut Workspace<T>,
    [left, right]: [bool; 2],
    outputs: &mut [&mut [u8]],
) -> Option<()> {
    let Workspace { a, u, v, values, scratch } = work;
    let (scaling, stack) = (Scaling::apply(a)?, MemStack::new(scratch));
    let (real, imaginary) = values.as_mut().two_cols_mut(0, 1);
    let (real, imaginary) = (real.as_diagonal_mut(), imaginary.as_diagonal_mut());
    let (left, right) = (if_wanted(u, left), if_wanted(v, right));
    evd::evd_real(a.as_ref(), real, imaginary, left, right, Par::Seq, stack, Default::default())
        .ok()?;

    // A conjugate pair's first vector has its real and imaginary parts in the pair's two columns.
    let mut places = Vec::with_capacity(a.nrows());
    while places.len() < a.nrows() {
        let at = places.len();
        // As in LAPACK, the value with the positive imaginary part comes first.
        let first = 1f64.copysign(values[(at, 1)].widen().re);
        let signs: &[f64] = if values[(at, 1)] == T::zeroed() { &[0.0] } else { &[first, -first] };
        places.extend(signs.iter().map(|&sign| (at, at + signs.len() - 1, sign)));
    }
    let join = |real: T, imaginary: T, sign: f64| {
        Complex64::new(real.widen().re, sign * imaginary.widen().re + 0.0)
    };
    let eigenvalues: Vec<_> =
        places.iter().map(|&(at, _, sign)| join(values[(at, 0)], values[(at, 1)], sign)).collect();
    let element = |of: &Mat<T>, row, at: usize| {
        let (real, imaginary, sign) = places[at];
        join(of[(row, real)], of[(row, imaginary)], sign)
    };
    store(work, &scaling, &eigenvalues, element, outputs)
}

pub fn of_complex<T: Number + RealField>(
    work: &mut Workspace<Complex<T>>,
    [left, right]: [bool; 2],
    outputs: &mut [&mut [u8]],
) -> Option<()>
where
    Complex<T>: Number,
{
    let Workspace { a, u, v, values, scratch } = work;
    let (scaling, stack) = (Scaling::apply(a)?, MemStack::new(scratch));
    let diagonal = values.col_mut(0).as_diagonal_mut();
    let (left, right) = (if_wanted(u, left), if_wanted(v, right));
    evd::evd_cplx(a.as_ref(), diagonal, left, right, Par::Seq, stack, Default::default()).ok()?;
    let eigenvalues: Vec<_> = values.col_as_slice(0).iter().map(|value| value.widen()).collect();
    store(work, &scaling, &eigenvalues, |of, row, at| of[(row, at)].widen(), outputs)
}

/// A matrix was replaced by `D⁻¹ A D / whole`, for the diagonal matrix `D` of `weights`.
struct Scaling {
    whole: f64,
    weights: Vec<f64>,
}

impl Scaling {
    /// Evens out each row against its column, or else large elements would drown small eigenvalues.
    fn apply<T: Number>(a: &mut Mat<T>) -> Option<Self> {
        let (whole, size) = (normalise(a)?, a.nrows());
        let mut weights = vec![1.0; size];
        for at in (0..BALANCING_SWEEPS).flat_map(|_| 0..size) {
            let sum = |of: &dyn Fn(usize) -> T| {
                (0..size).map(|other| of(other).widen().l1_norm()).sum::<f64>()
            };
            let ratio = sum(&|other| a[(at, other)]) / sum(&|other| a[(other, at)]);
            let factor = (ratio.log2() / 2.0).trunc().exp2();
            if factor != 1.0 && (1e-30..1e30).contains(&(factor * weights[at])) {
                weights[at] *= factor;
                for other in (0..size).filter(|&other| other != at) {
                    a[(other, at)] = T::narrow(a[(other, at)].widen() * factor);
                    a[(at, other)] = T::narrow(a[(at, other)].widen() / factor);
                }
            }
        }
        Some(Self { whole: whole * normalise(a)?, weights })
    }
}

/// Writes the values, and the vectors with a length of one and their largest element real.
fn store<T: Number>(
    work: &Workspace<T>,
    scaling: &Scaling,
    values: &[Complex64],
    element: impl Fn(&Mat<T>, usize, usize) -> Complex64,
    outputs: &mut [&mut [u8]],
) -> Option<()> {
    let narrow = |z: Complex64| Complex::new(T::Part::of(z.re), T::Part::of(z.im));
    cast_slice_mut(outputs[0])
        .iter_mut()
        .zip(values)
        .for_each(|(to, value)| *to = narrow(value * scaling.whole));

    let size = values.len();
    let sides =
        [&work.u, &work.v].into_iter().enumerate().filter(|(_, vectors)| vectors.nrows() > 0);
    let mut repaired: Option<(Complex64, [Vec<Complex64>; 2])> = None;
    for ((side, vectors), output) in sides.zip(&mut outputs[1..]) {
        let output = cast_slice_mut(output);
        for (at, &value) in values.iter().enumerate() {
            let mut vector: Vec<_> = (0..size).map(|row| element(vectors, row, at)).collect();
            if !length(&vector).is_normal() {
                if repaired.as_ref().is_none_or(|known| known.0 != value) {
                    repaired = Some((value, null_vectors(&work.a, value)?));
                }
                vector.clone_from(&repaired.as_ref()?.1[side]);
            }
            let scale = length(&vector);
            for (z, weight) in vector.iter_mut().zip(&scaling.weights) {
                *z = *z / scale * if side == 0 { weight.recip() } else { *weight };
            }
            let largest =
                *vector.iter().rev().max_by(|x, y| x.norm_sqr().total_cmp(&y.norm_sqr()))?;
            let turn = largest.conj() / (largest.norm() * length(&vector)).copysign(largest.re);
            for (row, &z) in vector.iter().enumerate() {
                output[row * size + at] =
                    narrow(if z == largest { (z * turn).re.into() } else { z * turn });
            }
        }
    }
    Some(())
}

fn length(vector: &[Complex64]) -> f64 {
    vector.iter().map(|z| z.norm_sqr()).sum::<f64>().sqrt()
}

/// The left and right eigenvectors for `value`, by a slow method that cannot overflow, as faer's
/// does on a defective matrix.
fn null_vectors<T: Number>(a: &Mat<T>, value: Complex64) -> Option<[Vec<Complex64>; 2]> {
    let shifted = |row, column| a[(row, column)].widen() - value * f64::from(row == column);
    let svd = Mat::from_fn(a.nrows(), a.ncols(), shifted).thin_svd().ok()?;
    Some([svd.U(), svd.V()].map(|vectors| vectors.col(a.nrows() - 1).iter().copied().collect()))
}
