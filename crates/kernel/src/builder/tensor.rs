//! Instructions for tensor cores, which are never merged, moved or removed.

use super::Builder;
use crate::tensor::{Left, MatrixOp, Rows, TensorOp, Tile};
use crate::{Access, Reg, Scalar, Statement, Type};

impl Builder {
    /// Asks for few enough registers that this many groups fit on a multiprocessor.
    pub fn keep_resident(&mut self, groups: u32) {
        self.kernel.resident_groups = groups;
    }

    /// Adds an instruction that has no result.
    pub fn tensor(&mut self, op: TensorOp) {
        self.push(Statement::Tensor(op));
    }

    pub fn load_matrices(&mut self, local: u32, index: Reg, transposed: bool) -> Reg {
        let op = |result| TensorOp::LoadMatrices { result, local, index, transposed };
        self.tensor_value(Scalar::U32.lanes(4), op)
    }

    pub fn multiply_fragments(&mut self, input: Scalar, left: Reg, right: Reg, sum: Reg) -> Reg {
        let op = |result| TensorOp::Multiply { result, input, left, right, sum };
        self.tensor_value(self.type_of(sum), op)
    }

    pub fn multiply_async(&mut self, input: Scalar, left: Left, right: Tile, sum: Reg) -> Reg {
        let op = |result| TensorOp::MultiplyAsync { result, input, left, right, sum };
        self.tensor_value(self.type_of(sum), op)
    }

    /// A copy of `value` for asynchronous products to use up, or to read once they have finished.
    pub fn hold(&mut self, value: Reg) -> Reg {
        self.tensor_value(self.type_of(value), |result| TensorOp::Hold { result, value })
    }

    pub fn matrix(&mut self, op: MatrixOp, operands: &[Reg]) -> Reg {
        let op = |result| TensorOp::Matrix { op, result: Some(result), operands: operands.into() };
        self.tensor_value(Scalar::F32.into(), op)
    }

    pub fn store_matrix(&mut self, to: Rows, index: Reg, sums: Reg) {
        let operands = [index, sums].as_slice().into();
        self.tensor(TensorOp::Matrix { op: MatrixOp::Store(to), result: None, operands });
    }

    pub fn receive(&mut self, from: Access) -> Reg {
        self.tensor_value(Scalar::U32.lanes(4), |result| TensorOp::Receive { result, from })
    }

    fn tensor_value(&mut self, ty: Type, op: impl FnOnce(Reg) -> TensorOp) -> Reg {
        let result = self.define_here(ty);
        self.tensor(op(result));
        result
    }
}
