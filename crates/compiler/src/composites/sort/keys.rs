//! Finds the keys that a comparator orders by.

use itertools::Itertools;
use millstream_graph::{BinaryOp, Comparison, DType, Direction, Graph, Op, Value};
use rustc_hash::FxHashMap;

use super::apply;
use crate::arrays::Array;
use crate::passes::lift::is_liftable;

/// Unsigned keys for the elements of `rows`, the most significant first, if the comparator is
/// `f(a) < f(b)` or `f(a) < f(b) || f(a) == f(b) && ...`, with either direction for each `f`.
pub fn of_comparator<'a>(comparator: &Graph, rows: &[Array<'a>]) -> Option<Vec<Array<'a>>> {
    let found = Analysis::new(comparator).keys()?;
    let mut extractor = comparator.clone();
    extractor.outputs = found.iter().map(|key| key.value).collect();

    let mut keys: Vec<Array> = Vec::new();
    for (values, Key { comparison, .. }) in apply(&extractor, rows, rows).into_iter().zip(found) {
        let key = unsigned(values, comparison.total_order);
        let key = if comparison.direction == Direction::Gt { !key } else { key };
        match keys.last_mut() {
            Some(major) if [*major, key].iter().all(|key| key.dtype() == DType::U32) => {
                *major = major.convert(DType::U64) << 32 | key.convert(DType::U64);
            }
            _ => keys.push(key),
        }
    }
    Some(keys)
}

pub fn has_one_key(comparator: &Graph) -> bool {
    is_liftable(comparator) && Analysis::new(comparator).keys().is_some_and(|keys| keys.len() == 1)
}

/// Maps real numbers to u32s or u64s in the same order. Without `total_order`, the two zeros are
/// equal and NaNs come last.
pub fn unsigned(values: Array<'_>, total_order: bool) -> Array<'_> {
    use DType::*;
    let dtype = values.dtype();
    let (float, signed, unsigned) =
        if dtype.bits() == 64 { (F64, I64, U64) } else { (F32, I32, U32) };
    let sign = 1u64 << (unsigned.bits() - 1);
    if dtype.is_signed() {
        return values.convert(signed).bitcast(unsigned) ^ sign;
    } else if !dtype.is_float() {
        return values.convert(unsigned);
    }
    let mut values = values.convert(float);
    if !total_order {
        values = values.except(values.eq(0), 0).except(values.ne(values), f64::NAN);
    }
    let bits = values.bitcast(unsigned);
    (bits | sign).only_if(bits.lt(sign), !bits)
}

#[derive(Clone, Copy)]
struct Key {
    /// Computed from the comparator's first element alone.
    value: Value,
    /// With `value` on the left.
    comparison: Comparison,
}

struct Analysis<'a> {
    region: &'a Graph,
    /// For each node: whether it depends on the first element, and whether on the second.
    sides: Vec<[bool; 2]>,
    /// For each node, a number that it shares with those that compute the same from either element.
    forms: Vec<usize>,
}

impl<'a> Analysis<'a> {
    fn new(region: &'a Graph) -> Self {
        let (mut sides, mut forms) = (Vec::<[bool; 2]>::new(), Vec::new());
        let mut known = FxHashMap::default();
        for node in region.nodes() {
            let inputs = || node.inputs.iter().map(|input| input.node.index());
            let (op, side) = match node.op {
                Op::Parameter(position) => {
                    (Op::Parameter(position / 2), [0, 1].map(|side| position % 2 == side))
                }
                _ => (node.op.clone(), [0, 1].map(|side| inputs().any(|input| sides[input][side]))),
            };
            let fresh = known.len();
            forms.push(
                *known
                    .entry((op, inputs().map(|input| forms[input]).collect_vec()))
                    .or_insert(fresh),
            );
            sides.push(side);
        }
        Self { region, sides, forms }
    }

    fn keys(&self) -> Option<Vec<Key>> {
        let strict = |value| {
            self.key(value)
                .filter(|key| matches!(key.comparison.direction, Direction::Lt | Direction::Gt))
        };
        let (mut keys, mut rest) = (Vec::new(), self.region.outputs[0]);
        loop {
            if let Some(key) = strict(rest) {
                keys.push(key);
                return Some(keys);
            }
            let (key, tie) = self.either_way(rest, BinaryOp::Or, strict)?;
            let same_key = |value| {
                let equal = Comparison { direction: Direction::Eq, ..key.comparison };
                self.key(value).filter(|other| {
                    other.comparison == equal && self.form(other.value) == self.form(key.value)
                })
            };
            rest = self.either_way(tie, BinaryOp::And, same_key)?.1;
            keys.push(key);
        }
    }

    /// If `value` is an `op` with an operand that `read` accepts: that key, and the other operand.
    fn either_way(
        &self,
        value: Value,
        op: BinaryOp,
        read: impl Fn(Value) -> Option<Key>,
    ) -> Option<(Key, Value)> {
        let node = self.region.node(value.node);
        (node.op == Op::Binary(op)).then_some(())?;
        [0, 1].into_iter().find_map(|at| Some((read(node.inputs[at])?, node.inputs[1 - at])))
    }

    /// Reads a comparison of one function of the two elements.
    fn key(&self, value: Value) -> Option<Key> {
        let node = self.region.node(value.node);
        let (Op::Compare(mut comparison), &[left, right]) = (node.op.clone(), &node.inputs[..])
        else {
            return None;
        };
        if self.form(left) != self.form(right) || self.region.dtype(left).is_complex() {
            return None;
        }
        match [left, right].map(|value| self.sides[value.node.index()]) {
            [[true, false], [false, true]] => Some(Key { value: left, comparison }),
            [[false, true], [true, false]] => {
                comparison.direction = match comparison.direction {
                    Direction::Lt => Direction::Gt,
                    Direction::Gt => Direction::Lt,
                    Direction::Eq => Direction::Eq,
                    _ => return None,
                };
                Some(Key { value: right, comparison })
            }
            _ => None,
        }
    }

    fn form(&self, value: Value) -> usize {
        self.forms[value.node.index()]
    }
}
