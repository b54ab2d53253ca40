//! Vector registers of complex numbers, in either precision.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use num_complex::Complex;
use pulp::Simd;

pub trait InRegisters: Sized {
    type Register<S: Simd>: Pod;

    fn splat<S: Simd>(simd: S, value: Complex<Self>) -> Self::Register<S>;

    /// The sum, and the difference.
    fn butterfly<S: Simd>(simd: S, pair: [Self::Register<S>; 2]) -> [Self::Register<S>; 2];

    /// Exchanges the real and the imaginary parts.
    fn swap<S: Simd>(simd: S, x: Self::Register<S>) -> Self::Register<S>;

    /// `x * y + sum` for the real parts, and the same for the imaginary ones.
    fn fma_by_parts<S: Simd>(simd: S, operands: [Self::Register<S>; 3]) -> Self::Register<S>;
}

macro_rules! in_registers {
    ($real:ty, $register:ident, $splat:ident, $add:ident, $sub:ident, $swap:ident, $fma:ident) => {
        impl InRegisters for $real {
            type Register<S: Simd> = S::$register;

            #[inline(always)]
            fn splat<S: Simd>(simd: S, value: Complex<Self>) -> S::$register {
                simd.$splat(value)
            }

            #[inline(always)]
            fn butterfly<S: Simd>(simd: S, [x, y]: [S::$register; 2]) -> [S::$register; 2] {
                [simd.$add(x, y), simd.$sub(x, y)]
            }

            #[inline(always)]
            fn swap<S: Simd>(simd: S, x: S::$register) -> S::$register {
                simd.$swap(x)
            }

            #[inline(always)]
            fn fma_by_parts<S: Simd>(simd: S, [x, y, sum]: [S::$register; 3]) -> S::$register {
                let (x, y, mut sum) = ([x], [y], [sum]);
                // Without vector instructions, a complex register is two real ones.
                for (at, part) in cast_slice_mut(&mut sum).iter_mut().enumerate() {
                    *part = simd.$fma(cast_slice(&x)[at], cast_slice(&y)[at], *part);
                }
                sum[0]
            }
        }
    };
}

in_registers!(f32, c32s, splat_c32s, add_c32s, sub_c32s, swap_re_im_c32s, mul_add_f32s);
in_registers!(f64, c64s, splat_c64s, add_c64s, sub_c64s, swap_re_im_c64s, mul_add_f64s);
