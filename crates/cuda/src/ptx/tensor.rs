//! Asynchronous copies, `mma` and `wgmma`.

use millstream_kernel::tensor::{Left, Queue, TILE_ROW_BYTES, TensorOp, Tile};
use millstream_kernel::{Access, Memory, Reg, Scalar};

use super::variables::{Class, Var, braced};
use super::{Emitter, define, emit};

/// The type of a product's operands, and how many of them it sums.
fn operand_format(input: Scalar) -> (&'static str, usize) {
    match input {
        Scalar::F16 => ("f16", 16),
        Scalar::Bf16 => ("bf16", 16),
        _ => ("tf32", 8),
    }
}

impl Emitter<'_> {
    pub(super) fn tensor(&mut self, op: &TensorOp) {
        match *op {
            TensorOp::Matrix { .. } => unreachable!("the target has no cooperative matrices"),
            TensorOp::Copy { to, from, bytes } => self.copy_async(to, from, bytes),
            TensorOp::Commit(Queue::Copies) => emit!(self, "cp.async.commit_group"),
            TensorOp::Commit(Queue::Products) => emit!(self, "wgmma.commit_group.sync.aligned"),
            TensorOp::Wait(Queue::Copies, left) => emit!(self, "cp.async.wait_group {left}"),
            TensorOp::Wait(Queue::Products, left) => {
                emit!(self, "wgmma.wait_group.sync.aligned {left}");
            }
            TensorOp::PublishLocals => emit!(self, "fence.proxy.async.shared::cta"),
            TensorOp::PublishValues => emit!(self, "wgmma.fence.sync.aligned"),
            TensorOp::LoadMatrices { result, local, index, transposed } => {
                let address = self.address(Memory::Local(local), self.lane(index, 0), 0);
                let words = self.variables(Class::Word, 4);
                let (order, list) = (if transposed { ".trans" } else { "" }, braced(&words));
                emit!(self, "ldmatrix.sync.aligned.m8n8.x4{order}.shared.b16 {list}, {address}");
                self.bind(result, words);
            }
            TensorOp::Multiply { result, input, left, right, sum } => {
                let (format, depth) = operand_format(input);
                let [a, b, c] = [left, right, sum].map(|reg| braced(&self.lanes(reg)));
                let words = self.variables(Class::Word, 4);
                let types = format!("m16n8k{depth}.row.col.f32.{format}.{format}.f32");
                emit!(self, "mma.sync.aligned.{types} {}, {a}, {b}, {c}", braced(&words));
                self.bind(result, words);
            }
            TensorOp::Send { to, value } => {
                let address = self.address(to.memory, self.lane(to.index, 0), 0);
                let value = self.lane(value, 0);
                emit!(self, "st.relaxed.gpu.global.u32 {address}, {value}");
            }
            TensorOp::Receive { result, from } => {
                let address = self.address(from.memory, self.lane(from.index, 0), 0);
                let words = self.variables(Class::Word, 4);
                emit!(self, "ld.relaxed.gpu.global.v4.u32 {}, {address}", braced(&words));
                self.bind(result, words);
            }
            TensorOp::Hold { result, value } => {
                let lanes = self.lanes(value).iter().map(|&lane| self.copy(lane)).collect();
                self.bind(result, lanes);
            }
            TensorOp::MultiplyAsync { result, input, left, right, sum } => {
                self.multiply_async(input, left, right, sum);
                self.bind(result, self.lanes(sum));
            }
        }
    }

    fn copy_async(&mut self, to: Access, from: Access, bytes: u8) {
        let [target, source] = [to, from].map(|a| self.address(a.memory, self.lane(a.index, 0), 0));
        let present = from.mask.map(|mask| {
            let mask = self.lane(mask, 0);
            define!(self, Class::Word, "selp.u32", "{bytes}, 0, {mask}")
        });
        let present = present.map(|size| format!(", {size}")).unwrap_or_default();
        let cache = if bytes == 16 { "cg" } else { "ca" };
        emit!(self, "cp.async.{cache}.shared.global {target}, {source}, {bytes}{present}");
    }

    fn multiply_async(&mut self, input: Scalar, left: Left, right: Tile, sum: Reg) {
        let (format, depth) = operand_format(input);
        let (a, tiles) = match left {
            Left::Fragment(fragment) => (braced(&self.lanes(fragment)), vec![right]),
            Left::Tile(tile) => (self.describe(tile).to_string(), vec![tile, right]),
        };
        let b = self.describe(right);
        // Only 16-bit tiles have a choice of order.
        let tiles = tiles.iter().filter(|_| input != Scalar::F32);
        let orders: String =
            tiles.map(|t| [", 0", ", 1"][t.transposed.is_some() as usize]).collect();
        let sums = self.lanes(sum);
        let types = format!("m64n{}k{depth}.f32.{format}.{format}", 2 * sums.len());
        let sums = braced(&sums);
        emit!(self, "wgmma.mma_async.sync.aligned.{types} {sums}, {a}, {b}, 1, 1, 1{orders}");
    }

    /// A matrix descriptor, whose addresses and distances count units of 16 bytes.
    fn describe(&mut self, tile: Tile) -> Var {
        const SWIZZLE_128_BYTES: u32 = 1 << 30;
        let (base, displacement) = self.locate(Memory::Local(tile.local), self.lane(tile.index, 0));
        let leading = i64::from(tile.transposed.unwrap_or(16) / 16);
        let rest = displacement / 16 + (leading << 16);
        let field = define!(self, Class::Word, "bfe.u32", "{base}, 4, 14");
        let low = define!(self, Class::Word, "add.s32", "{field}, {rest}");
        let high = SWIZZLE_128_BYTES | (8 * TILE_ROW_BYTES / 16) as u32;
        let high = self.constant(Scalar::U32, high.into());
        define!(self, Class::Long, "mov.b64", "{{{low}, {high}}}")
    }
}
