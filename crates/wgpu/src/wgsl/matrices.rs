//! Cooperative matrices. WGSL takes their type from the array that they are loaded from, and
//! shared memory holds words. So operands are written as `f32`, and retyped in the SPIR-V.

use millstream_kernel::Reg;
use millstream_kernel::tensor::{MatrixOp, Rows};

use super::Printer;

impl Printer<'_> {
    pub(super) fn matrix(&mut self, op: MatrixOp, result: Option<Reg>, operands: &[Reg]) {
        let operands: Vec<String> = operands.iter().map(|&reg| self.lane(reg, 0)).collect();
        let place = |Rows { local, pitch }| {
            format!("&local{local}[u32({}) / 4u], {}u", operands[0], pitch / 4)
        };
        let value = match op {
            MatrixOp::Zero { size } => format!("coop_mat{size}x{size}<f32, C>()"),
            MatrixOp::Load { from, size, input, is_left, transposed } => {
                self.operands = Some(input);
                // The plain form reads by columns.
                let (role, order) =
                    (if is_left { 'A' } else { 'B' }, if transposed { "" } else { "T" });
                format!(
                    "coopLoad{order}<coop_mat{size}x{size}<f32 /* {input} */, {role}>>({})",
                    place(from)
                )
            }
            MatrixOp::MultiplyAdd => format!("coopMultiplyAdd({})", operands.join(", ")),
            MatrixOp::Store(to) => format!("coopStoreT({}, {});", operands[1], place(to)),
        };
        self.uses_subgroups = true;
        match result {
            Some(result) => self.lanes[result.0 as usize] = vec![self.bind(&value)],
            None => self.line(&value),
        }
    }
}
