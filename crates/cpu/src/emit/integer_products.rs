//! The `Fma` of narrow integers, which sums neighbouring products in each 32-bit lane.

use itertools::Itertools;
use millstream_kernel::{Reg, Scalar};

use super::Function;
use super::value::{Element, Value};
use crate::Isa;

/// The narrowest vector that has the instructions.
const FEWEST_LANES: u16 = 4;

impl Function<'_> {
    pub(super) fn integer_products(&mut self, mut x: Reg, mut y: Reg, sum: Reg) -> Value {
        if self.type_of(y).scalar == Scalar::U8 {
            (x, y) = (y, x);
        }
        let scalars = [x, y].map(|reg| self.type_of(reg).scalar);
        let operands = [sum, x, y].map(|reg| self.get(reg));
        let lanes = operands[0].ty.lanes;
        let width = lanes.min(self.isa.typical().vector_bytes as u16 / 4);
        let fills_vectors = lanes >= FEWEST_LANES && lanes.is_power_of_two();
        let Some(name) = instruction(self.isa, scalars, width).filter(|_| fills_vectors) else {
            return self.products_written_out(scalars, operands);
        };
        let pieces = (0..lanes / width).map(|piece| {
            let [sum, x, y] = operands.map(|whole| {
                let count = whole.ty.lanes / (lanes / width);
                self.out.shuffle(whole, whole, &(piece * count..(piece + 1) * count).collect_vec())
            });
            if scalars[0] == Scalar::I16 {
                let products = self.out.call(sum.ty, &name, &[x, y]);
                return self.out.binary("add", sum, products);
            }
            self.needs_byte_products = true;
            let ty = if self.isa == Isa::Neon { x.ty } else { sum.ty };
            let [x, y] = [x, y].map(|bytes| self.out.bitcast(bytes, ty));
            self.out.call(sum.ty, &name, &[sum, x, y])
        });
        let pieces = pieces.collect_vec();
        self.out.concat(&pieces)
    }

    fn products_written_out(&mut self, scalars: [Scalar; 2], [sum, x, y]: [Value; 3]) -> Value {
        let [x, y] = [(x, scalars[0]), (y, scalars[1])].map(|(value, scalar)| {
            let extend = if scalar.is_signed() { "sext" } else { "zext" };
            self.out.cast(extend, value, value.ty.of(Element::Int(32)))
        });
        let mut products = self.out.binary("mul", x, y);
        while products.ty != sum.ty {
            let [even, odd] = [0, 1].map(|first| {
                let picks = (first..products.ty.lanes).step_by(2).collect_vec();
                self.out.shuffle(products, products, &picks)
            });
            products = self.out.binary("add", even, odd);
        }
        self.out.binary("add", sum, products)
    }
}

/// The intrinsic that sums products of these types in so many lanes.
fn instruction(isa: Isa, scalars: [Scalar; 2], lanes: u16) -> Option<String> {
    use Scalar::{I8, I16, U8};
    Some(match (isa, scalars, lanes) {
        (Isa::Neon, [I8, I8], _) => "aarch64.neon.sdot.v4i32.v16i8".into(),
        (Isa::Neon, [U8, U8], _) => "aarch64.neon.udot.v4i32.v16i8".into(),
        (Isa::Neon, ..) => return None,
        (_, [U8, I8], _) => format!("x86.avx512.vpdpbusd.{}", 32 * lanes),
        (_, [I16, I16], 4) => "x86.sse2.pmadd.wd".into(),
        (_, [I16, I16], 8) => "x86.avx2.pmadd.wd".into(),
        (_, [I16, I16], _) => "x86.avx512.pmaddw.d.512".into(),
        _ => return None,
    })
}
