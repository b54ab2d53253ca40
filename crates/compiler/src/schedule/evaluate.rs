//! Emits a nest's expressions at a point. Every schedule, for every target, goes through here.

mod access;
mod interleaving;
mod patterns;

use millstream_graph::{BinaryOp, DType};
use millstream_kernel::{Builder, Memory, Reg, scalar};

pub use self::access::shuffled_strides;
pub use self::interleaving::{MOST_INTERLEAVED, interleaved_with};
pub use self::patterns::LanePattern;
use super::point::Known;
use super::{Point, Signature};
use crate::nest::{BufferId, Combiner, Expr, ExprId, Exprs, Nest, Store};

/// Values are in the carrier types of `millstream_kernel::scalar`.
#[derive(Clone, Copy)]
pub struct Evaluator<'a> {
    exprs: &'a Exprs,
    stores: &'a [Store],
    pub signature: &'a Signature,
}

impl<'a> Evaluator<'a> {
    pub fn new(nest: &'a Nest, signature: &'a Signature) -> Self {
        Self { exprs: &nest.exprs, stores: &nest.stores, signature }
    }

    pub fn exprs(&self) -> &'a Exprs {
        self.exprs
    }

    /// One of the nest's buffers.
    pub fn memory(&self, b: &mut Builder, buffer: BufferId, dtype: DType) -> Memory {
        let written = self.stores.iter().any(|store| store.buffer == buffer);
        self.signature.memory(b, buffer, scalar::storage(dtype), written)
    }

    pub fn value(&self, b: &mut Builder, point: &mut Point, id: ExprId) -> Reg {
        self.evaluate(b, point, &[id], &[]);
        point.known[&id].value
    }

    pub fn values(&self, b: &mut Builder, point: &mut Point, ids: &[ExprId]) -> Vec<Reg> {
        self.evaluate(b, point, ids, &[]);
        ids.iter().map(|id| point.known[id].value).collect()
    }

    /// A value in the form that memory holds.
    pub fn stored(&self, b: &mut Builder, point: &mut Point, id: ExprId) -> Reg {
        let value = self.value(b, point, id);
        point.known[&id].stored.unwrap_or_else(|| scalar::encode(b, self.exprs.dtype(id), value))
    }

    /// Says what an expression's value is at this point, so that it is not loaded or computed.
    pub fn assume(&self, point: &mut Point, id: ExprId, value: Reg) {
        point.known.insert(id, Known { value, stored: None, vars: self.exprs.vars(id) });
    }

    /// Like [`Self::assume`], for a value in the form that memory holds.
    pub fn assume_stored(&self, b: &mut Builder, point: &mut Point, id: ExprId, stored: Reg) {
        let value = scalar::decode(b, self.exprs.dtype(id), stored);
        point.known.insert(id, Known { value, stored: Some(stored), vars: self.exprs.vars(id) });
    }

    /// Does the stores at these positions in the nest, after all the loads that they need.
    pub fn store_all(&self, b: &mut Builder, point: &mut Point, positions: &[usize]) {
        let stores = || positions.iter().map(|&position| &self.stores[position]);
        self.evaluate(b, point, &stores().flat_map(Store::roots).collect::<Vec<_>>(), &[]);
        for (&position, store) in positions.iter().zip(stores()) {
            if let Some(lanes) = point.lanes
                && let Some(group) = self.woven_with(b, lanes, positions, position)
            {
                if group[0] == position {
                    self.store_woven(b, point, lanes, &group);
                }
                continue;
            }
            let value = self.stored(b, point, store.value);
            let memory = self.memory(b, store.buffer, self.exprs.dtype(store.value));
            self.write(b, point, memory, &store.index, value, None);
        }
    }

    /// A reduction's accumulators before it has taken in anything.
    pub fn initial(&self, b: &mut Builder, reduce: ExprId, lanes: u16) -> Vec<Reg> {
        let values = self.values(b, &mut Point::default(), &self.exprs.reduction(reduce).initial);
        values.into_iter().map(|value| b.splat(value, lanes)).collect()
    }

    /// Takes in a reduction's operands at a point. Where the point's masks are off, and for lanes
    /// only if they run along a reduced variable, the accumulators stay as they are.
    pub fn accumulate(
        &self,
        b: &mut Builder,
        point: &mut Point,
        reduce: ExprId,
        accumulators: &[Reg],
    ) -> Vec<Reg> {
        let reduction = self.exprs.reduction(reduce);
        let mut operands = self.values(b, point, &reduction.operands);
        let updated = if let Combiner::Products(_) = reduction.combiner {
            let dtype = self.exprs.dtype(reduce);
            for (operand, &id) in operands.iter_mut().zip(&reduction.operands) {
                *operand = scalar::convert(b, self.exprs.dtype(id), dtype, *operand);
            }
            vec![self.add_product(b, reduce, [operands[0], operands[1]], accumulators[0])]
        } else {
            self.merge(b, reduce, accumulators, &operands)
        };
        let reduced_lanes = point.lanes.filter(|lanes| reduction.vars.contains(&lanes.var));
        match b.and_masks(point.mask, reduced_lanes.and_then(|lanes| lanes.mask)) {
            None => updated,
            Some(mask) => updated
                .iter()
                .zip(accumulators)
                .map(|(&new, &old)| b.select(mask, new, old))
                .collect(),
        }
    }

    /// One step of a reduction that sums products, with factors in the type of the sum.
    pub fn add_product(&self, b: &mut Builder, reduce: ExprId, [x, y]: [Reg; 2], sum: Reg) -> Reg {
        let operands = &self.exprs.reduction(reduce).operands;
        match (&self.exprs[operands[0]], &self.exprs[operands[1]]) {
            (&Expr::Packed(first, _), &Expr::Packed(second, _)) => {
                b.packed_fma([first, second].map(scalar::storage), x, y, sum)
            }
            _ => multiply_add(b, self.exprs.dtype(reduce), x, y, sum),
        }
    }

    /// Joins two partial results of a reduction, the earlier one first.
    pub fn merge(
        &self,
        b: &mut Builder,
        reduce: ExprId,
        first: &[Reg],
        second: &[Reg],
    ) -> Vec<Reg> {
        let combiner = &self.exprs.reduction(reduce).combiner;
        self.combine(b, combiner, self.exprs.dtype(reduce), first, second)
    }

    /// Applies a combiner whose first value is a `dtype`.
    pub fn combine(
        &self,
        b: &mut Builder,
        combiner: &Combiner,
        dtype: DType,
        first: &[Reg],
        second: &[Reg],
    ) -> Vec<Reg> {
        let op = match combiner {
            Combiner::Monoid(monoid) => monoid.op(),
            Combiner::Products(_) => BinaryOp::Add,
            Combiner::General(function) => {
                let inside = Evaluator { exprs: &function.exprs, stores: &[], ..*self };
                let mut point = Point::default();
                inside.evaluate(b, &mut point, &function.results, &[first, second].concat());
                return function.results.iter().map(|id| point.known[id].value).collect();
            }
        };
        vec![scalar::binary(b, op, dtype, first[0], second[0])]
    }

    fn evaluate(&self, b: &mut Builder, point: &mut Point, roots: &[ExprId], operands: &[Reg]) {
        if roots.iter().all(|root| point.known.contains_key(root)) {
            return;
        }
        let is_leaf =
            |id| point.known.contains_key(&id) || matches!(self.exprs[id], Expr::Reduced(..));
        for id in self.exprs.needed(roots, is_leaf) {
            if !point.known.contains_key(&id) {
                let dtype = self.exprs.dtype(id);
                let stored = self.moved_bits(b, point, id);
                let value = match (stored, &self.exprs[id]) {
                    (Some(stored), Expr::Load(_) | Expr::Bitcast(..)) => {
                        scalar::decode(b, dtype, stored)
                    }
                    _ => self.compute(b, point, id, operands),
                };
                point.known.insert(id, Known { value, stored, vars: self.exprs.vars(id) });
            }
        }
    }

    /// In a generic kernel a number may follow from the shapes, as a mean's divisor does, so it is an argument.
    fn constant(&self, b: &mut Builder, dtype: DType, bits: u64) -> Reg {
        if !self.signature.is_generic() || bits == 0 || dtype.bits() < 32 {
            return scalar::constant(b, dtype, bits);
        }
        let (argument, storage) = (self.signature.argument(b, bits as i64), scalar::storage(dtype));
        let bits = b.convert(argument, storage.unsigned());
        b.bitcast(bits, storage)
    }

    /// The stored form of an expression that only moves bits.
    fn moved_bits(&self, b: &mut Builder, point: &mut Point, id: ExprId) -> Option<Reg> {
        let dtype = self.exprs.dtype(id);
        let is_narrow_float = dtype.accumulator() != dtype;
        match self.exprs[id] {
            Expr::Load(ref load) => Some(self.load(b, point, load)),
            Expr::Bitcast(_, value) => {
                let bits = self.stored(b, point, value);
                Some(b.bitcast(bits, scalar::storage(dtype)))
            }
            Expr::Constant(_, bits) if is_narrow_float => {
                Some(b.constant(scalar::storage(dtype), bits))
            }
            Expr::Select(condition, x, y) if is_narrow_float => {
                let (x, y) = (point.known[&x].stored?, point.known[&y].stored?);
                Some(b.select(point.known[&condition].value, x, y))
            }
            _ => None,
        }
    }

    fn compute(&self, b: &mut Builder, point: &mut Point, id: ExprId, operands: &[Reg]) -> Reg {
        let dtype = self.exprs.dtype(id);
        let of = |id: ExprId| point.known[&id].value;
        match self.exprs[id] {
            Expr::Constant(_, bits) => self.constant(b, dtype, bits),
            Expr::Index(_, ref index) => {
                let value = self.index_across(b, point, index);
                b.convert(value, scalar::carrier(dtype))
            }
            Expr::Within(ref bound) => self.within(b, point, bound),
            Expr::Unary(op, x) => scalar::unary(b, op, self.exprs.dtype(x), of(x)),
            Expr::Binary(op, x, y) => {
                use BinaryOp::{Add, Maximum, Minimum, Multiply, Subtract};
                let y = match self.exprs[y] {
                    // These have cheaper forms for a right operand that is known.
                    Expr::Constant(_, bits)
                        if !(matches!(op, Add | Subtract | Multiply | Maximum | Minimum)
                            || op == BinaryOp::Divide && dtype.is_float()) =>
                    {
                        scalar::constant(b, dtype, bits)
                    }
                    _ => of(y),
                };
                scalar::binary(b, op, dtype, of(x), y)
            }
            Expr::Fma(x, y, z) => scalar::fma(b, dtype, of(x), of(y), of(z)),
            Expr::Compare(how, x, y) => scalar::compare(b, how, self.exprs.dtype(x), of(x), of(y)),
            Expr::Select(condition, x, y) => b.select(of(condition), of(x), of(y)),
            Expr::Convert(_, x) => scalar::convert(b, self.exprs.dtype(x), dtype, of(x)),
            Expr::ReducePrecision { exponent_bits, mantissa_bits, value } => {
                scalar::reduce_precision(b, dtype, exponent_bits, mantissa_bits, of(value))
            }
            Expr::Packed(_, word) => of(word),
            Expr::Reduced(reduce, position) => point.results[&reduce][position],
            Expr::Operand(_, position) => operands[position],
            Expr::Load(_) | Expr::Bitcast(..) | Expr::Reduce(_) => {
                unreachable!("{} is not computed from values", self.exprs[id].name())
            }
        }
    }
}

/// `x * y + sum` in a type that products accumulate in.
pub fn multiply_add(b: &mut Builder, dtype: DType, x: Reg, y: Reg, sum: Reg) -> Reg {
    if matches!(dtype, DType::F32 | DType::F64) {
        return b.loose_fma(x, y, sum);
    }
    if dtype.is_float() {
        return scalar::fma(b, dtype, x, y, sum);
    }
    let product = scalar::binary(b, BinaryOp::Multiply, dtype, x, y);
    scalar::binary(b, BinaryOp::Add, dtype, sum, product)
}
