//! Products of 8- and 16-bit integers, as products of 32-bit words that each hold several neighbours
//! in depth. One instruction multiplies two words' parts and adds them all to a sum. The nest of words
//! is scheduled as any other.
//!
//! x86 multiplies only unsigned bytes with signed ones. Where both operands are of one kind, the larger
//! is moved by 128, and the epilogue takes out 128 times the sum of the smaller. All of it wraps, so
//! the results are exact.

use itertools::Itertools;
use millstream_graph::{BinaryOp, DType, Monoid};
use millstream_kernel::index::{Bound, Index, Var, Vars};

use super::axis::round_up;
use super::product::Operand;
use super::staging::{Staged, schedule_all};
use crate::nest::{
    Combiner, Expr, ExprId, Exprs, Load, Nest, Reduction, Store, Substitution, points,
};
use crate::schedule::{Context, Job};
use crate::target::{ByteProducts, Cpu};

const WORD: DType = DType::I32;
/// Packing an operand pays if each of its elements is used this often.
const FEWEST_USES: i64 = 4;

pub struct Words {
    /// The original, with `along` padded to whole words and with its operands in their own types.
    nest: Nest,
    along: Var,
    /// The types of the parts of each operand's words.
    parts: [DType; 2],
    /// The operand whose bytes are moved by 128, to the other kind.
    moved: Option<usize>,
}

impl Words {
    /// `None` unless the nest is one product of narrow integers, which words would speed up.
    pub fn of(nest: &Nest, cpu: &Cpu) -> Option<Self> {
        let (reduce, reduction) = nest.reductions().exactly_one().ok()?;
        let (sum, outer) = (nest.exprs.dtype(reduce), Vars::of(&nest.outer));
        let is_product = matches!(reduction.combiner, Combiner::Products(_))
            && !matches!(nest.exprs[reduction.operands[0]], Expr::Packed(..))
            && sum.is_integer()
            && sum.bits() <= WORD.bits()
            && nest.stores.iter().all(|store| store.index.vars().without(outer).is_empty());
        is_product.then_some(())?;
        let operands = [0, 1].map(|side| before_widening(&nest.exprs, reduction.operands[side]));
        let sizes = operands.map(|id| points(&used(nest, id, &nest.vars())));
        let larger = usize::from(sizes[1] > sizes[0]);
        let (parts, moved) = parts(operands.map(|id| nest.exprs.dtype(id)), sum, larger, cpu)?;

        let count = parts_in_word(parts[0]);
        let along = reduction.vars.iter().copied().min_by_key(|&var| {
            let eighths = 8 * round_up(var.extent, count) / var.extent;
            (eighths, Operand::new(nest, operands[larger]).stride(var))
        })?;
        // A sum of one word would be no reduction.
        (points(&reduction.vars) > count).then_some(())?;
        let (padded, along) = padded(nest, operands, along, round_up(along.extent, count));
        let words = Self { nest: padded, along, parts, moved };
        let is_reused = points(&nest.vars()) / sizes[larger] >= FEWEST_USES;
        (is_reused || words.in_place(larger).is_some()).then_some(words)
    }

    pub fn emit(&self, cpu: &Cpu, context: &mut Context) -> Vec<Job> {
        let (reduce, reduction) = self.reduction();
        let mut nests = Vec::new();
        let mut nest = self.nest.clone();
        let operands = [0, 1].map(|side| {
            let loaded = self.in_place(side).or_else(|| {
                let (fill, load) = self.copied(side, context)?;
                nests.push(fill);
                Some(load)
            });
            let exprs = &mut nest.exprs;
            let word = match loaded {
                Some(load) => exprs.add(Expr::Load(load.into())),
                None => self.assembled(side, exprs),
            };
            let word = match self.moved == Some(side) {
                true => with_constant(exprs, BinaryOp::Xor, word, 0x8080_8080),
                false => word,
            };
            exprs.add(Expr::Packed(self.parts[side], word))
        });
        let vars = reduction.vars.iter().map(|&var| self.in_words(var)).filter(|it| it.extent > 1);
        let combiner = reduction.combiner.clone();
        let mut sum = sum_over(&mut nest.exprs, vars.collect(), operands.into(), combiner);
        if let Some(moved) = self.moved {
            let (sums, load) = self.sums_of(1 - moved, context);
            nests.push(sums);
            let factor = if self.parts[moved] == DType::U8 { -128 } else { 128 };
            let sums = nest.exprs.add(load);
            let excess = with_constant(&mut nest.exprs, BinaryOp::Multiply, sums, factor as u32);
            sum = nest.exprs.add(Expr::Binary(BinaryOp::Add, sum, excess));
        }
        let sum = nest.exprs.add(Expr::Convert(self.nest.exprs.dtype(reduce), sum));

        let same = Substitution::default();
        let epilogue = nest.exprs.import(&self.nest.exprs, &nest.roots(), &same, |exprs, expr| {
            if matches!(expr, Expr::Reduced(..)) { sum } else { exprs.add(expr) }
        });
        nest.stores = nest.stores.iter().map(|store| epilogue.store(&nest.exprs, store)).collect();
        nests.push(nest);
        schedule_all(nests, cpu, context)
    }

    fn reduction(&self) -> (ExprId, &Reduction) {
        self.nest.reductions().next().expect("a product has a reduction")
    }

    fn operand(&self, side: usize) -> ExprId {
        self.reduction().1.operands[side]
    }

    fn in_words(&self, var: Var) -> Var {
        let count = if var == self.along { parts_in_word(self.parts[0]) } else { 1 };
        Var { extent: var.extent / count, ..var }
    }

    /// Takes `along` to one part of each word.
    fn at_part(&self, part: i64) -> Substitution {
        let first = Index::from(self.in_words(self.along)) * parts_in_word(self.parts[0]);
        Substitution::from_iter([(self.along, first + part)])
    }

    /// A load of words, if this load of their parts covers whole ones.
    fn as_words(&self, load: &Load) -> Option<Load> {
        let count = parts_in_word(self.parts[0]);
        let is_whole = load.dtype.bits() == self.parts[0].bits()
            && load.index.is_affine()
            && load.index.stride(self.along) == Some(1)
            && load.index.is_aligned(self.along, count)
            && load.guard.iter().all(|bound| !bound.index.vars().contains(self.along))
            && self.nest.stores.iter().all(|store| store.buffer != load.buffer);
        let first = self.at_part(0);
        let index = load.index.substitute(&|var| first.get(var), &|&data| data.into());
        is_whole.then(|| Load { dtype: WORD, index: index.div(count), ..load.clone() })
    }

    fn in_place(&self, side: usize) -> Option<Load> {
        let Expr::Load(load) = &self.nest.exprs[self.operand(side)] else { return None };
        self.as_words(load)
    }

    /// A nest that copies an operand which runs along the words, and the load of the copy's words.
    fn copied(&self, side: usize, context: &mut Context) -> Option<(Nest, Load)> {
        let operand = Operand::new(&self.nest, self.operand(side));
        operand.runs_along(self.along).then_some(())?;
        let depth = self.reduction().1.vars.iter().copied().filter(|&var| var != self.along);
        let staged = Staged::distinct(&operand, &[], &self.nest.outer, &depth.collect_vec());
        let (fill, load) = staged.ending_in(self.along).fill(&self.nest, self.parts[side], context);
        Some((fill, self.as_words(&load).expect("the copy has whole words")))
    }

    /// An operand's word, from a value for each part.
    fn assembled(&self, side: usize, exprs: &mut Exprs) -> ExprId {
        let (operand, bits) = (self.operand(side), self.parts[side].bits() as u32);
        let unsigned = if bits == 8 { DType::U8 } else { DType::U16 };
        let parts = (0..parts_in_word(unsigned)).map(|part| {
            let at_part = self.at_part(part);
            let value =
                exprs.import(&self.nest.exprs, &[operand], &at_part, Exprs::add).id(operand);
            let value = exprs.add(Expr::Convert(unsigned, value));
            let value = exprs.add(Expr::Convert(WORD, value));
            with_constant(exprs, BinaryOp::ShiftLeft, value, part as u32 * bits)
        });
        let parts = parts.collect_vec().into_iter();
        parts.reduce(|x, y| exprs.add(Expr::Binary(BinaryOp::Or, x, y))).expect("there are parts")
    }

    /// A nest that sums an operand over the depth, and the load of a sum.
    fn sums_of(&self, side: usize, context: &mut Context) -> (Nest, Expr) {
        let operand = self.operand(side);
        let mut nest =
            Nest { outer: used(&self.nest, operand, &self.nest.outer), ..Nest::default() };
        let (same, exprs) = (Substitution::default(), &mut nest.exprs);
        let value = exprs.import(&self.nest.exprs, &[operand], &same, Exprs::add).id(operand);
        let terms = vec![exprs.add(Expr::Convert(WORD, value))];
        let depth = self.reduction().1.vars.clone();
        let value = sum_over(exprs, depth, terms, Combiner::Monoid(Monoid::Add));
        let buffer = context.temporary(nest.rows() as usize * WORD.bytes());
        let index = Index::row_major(&nest.outer);
        nest.stores.push(Store { buffer, index: index.clone(), value });
        (nest, Expr::load(buffer, WORD, index))
    }
}

fn parts_in_word(part: DType) -> i64 {
    (WORD.bits() / part.bits()) as i64
}

/// The types that a machine multiplies these operands in, and which of them it must have moved.
fn parts(
    operands: [DType; 2],
    sum: DType,
    larger: usize,
    cpu: &Cpu,
) -> Option<([DType; 2], Option<usize>)> {
    use DType::{I8, I16, U8};
    let holds = |part: DType, operand: DType| {
        // The low bits of a sum are the same whether its factors are signed or not.
        operand.is_integer() && (contains(part, operand) || sum.bits() <= part.bits())
    };
    let all_hold = |parts: &[DType; 2]| (0..2).all(|side| holds(parts[side], operands[side]));
    let (direct, opposite): (&[_], &[_]) = match cpu.byte_products {
        ByteProducts::None => (&[], &[]),
        ByteProducts::Alike => (&[[I8, I8], [U8, U8]], &[]),
        ByteProducts::Mixed => (&[[U8, I8], [I8, U8]], &[[I8, I8], [U8, U8]]),
    };
    let moved = opposite.iter().copied().find(all_hold).map(|mut parts| {
        parts[larger] = if parts[larger] == I8 { U8 } else { I8 };
        (parts, Some(larger))
    });
    let as_they_are = |all: &[[DType; 2]]| Some((all.iter().copied().find(all_hold)?, None));
    as_they_are(direct).or(moved).or_else(|| as_they_are(&[[I16, I16]]))
}

fn contains(wide: DType, narrow: DType) -> bool {
    let ((least, greatest), (low, high)) = (wide.integer_range(), narrow.integer_range());
    least <= low && high <= greatest
}

/// The narrowest integer that has the same value as an expression.
fn before_widening(exprs: &Exprs, id: ExprId) -> ExprId {
    match exprs[id] {
        Expr::Convert(to, value)
            if to.is_integer()
                && exprs.dtype(value).is_integer()
                && contains(to, exprs.dtype(value)) =>
        {
            before_widening(exprs, value)
        }
        _ => id,
    }
}

/// Those of `vars` that an expression depends on.
fn used(nest: &Nest, id: ExprId, vars: &[Var]) -> Vec<Var> {
    vars.iter().copied().filter(|&var| nest.exprs.vars(id).contains(var)).collect()
}

/// The product of `operands`, which are zero where `var` runs past its own extent to the new one.
fn padded(nest: &Nest, operands: [ExprId; 2], var: Var, extent: i64) -> (Nest, Var) {
    let longer = Var { extent, ..var };
    let (exists, substitution) =
        (Bound::new(longer.into(), var.extent), Substitution::from_iter([(var, longer.into())]));
    let guarded = |exprs: &mut Exprs, mut expr: Expr| {
        if let Expr::Load(load) = &mut expr
            && load.index.vars().contains(longer)
        {
            load.guard.push(exists.clone());
        }
        exprs.add(expr)
    };
    let padded = nest.rewritten(&substitution, |exprs, mut expr| {
        if let Expr::Reduce(reduction) = &mut expr {
            let imported = exprs.import(&nest.exprs, &operands, &substitution, guarded);
            let zeroed = operands.map(|id| match imported.id(id) {
                value if matches!(&exprs[value], Expr::Load(it) if it.guard.contains(&exists)) => {
                    value
                }
                value => {
                    let zero = exprs.add(Expr::Constant(exprs.dtype(value), 0));
                    let exists = exprs.all_within(vec![exists.clone()]);
                    exprs.add(Expr::Select(exists, value, zero))
                }
            });
            reduction.operands = zeroed.into();
        }
        exprs.add(expr)
    });
    (padded.pruned(), longer)
}

fn sum_over(
    exprs: &mut Exprs,
    vars: Vec<Var>,
    operands: Vec<ExprId>,
    combiner: Combiner,
) -> ExprId {
    let initial = vec![exprs.add(Expr::Constant(WORD, 0))];
    let reduction = Reduction { vars, operands, initial, combiner, running: false };
    let reduce = exprs.add(Expr::Reduce(reduction.into()));
    exprs.add(Expr::Reduced(reduce, 0))
}

fn with_constant(exprs: &mut Exprs, op: BinaryOp, word: ExprId, bits: u32) -> ExprId {
    let constant = exprs.add(Expr::Constant(WORD, bits.into()));
    exprs.add(Expr::Binary(op, word, constant))
}
