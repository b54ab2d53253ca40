//! Moves work that does not suit the tile loop into nests of its own, before and after it.

use itertools::Itertools;
use millstream_graph::DType;
use millstream_kernel::index::{Index, Var, gcd};

use super::axis::{in_proportion, scale};
use super::product::{Operand, Product};
use crate::nest::{Expr, ExprId, Exprs, Load, Nest, Store, Substitution, points};
use crate::schedule::cpu::{self, schedule};
use crate::schedule::split_k::SplitK;
use crate::schedule::{Context, Job};
use crate::target::Cpu;

/// An operand evaluated once for each of its distinct elements. For a convolution that is the
/// padded image, and not a copy for each place in the window.
pub struct Staged {
    operand: ExprId,
    /// Slowest first: the copy's variables, and where the product finds each.
    axes: Vec<(Var, Index)>,
    /// The product's variables in terms of the copy's.
    substitution: Substitution,
}

impl Staged {
    pub fn left_of(product: &Product) -> Self {
        Self::distinct(&product.left, &product.batch, &product.rows, &product.depth)
    }

    pub fn distinct(operand: &Operand, batch: &[Var], side: &[Var], depth: &[Var]) -> Self {
        let (used, vars) = (operand.vars(), [batch, side, depth].concat());
        let mut axes: Vec<(Var, Index, i64)> = (vars.iter().filter(|&&var| used.contains(var)))
            .map(|&var| (var, var.into(), operand.stride(var)))
            .collect();
        let mut substitution = Substitution::default();
        let pairs = side.iter().cartesian_product(depth);
        let windows = pairs.filter_map(|(&row, &depth)| Window::between(operand, row, depth));
        for window in windows.sorted_by_key(|window| -window.saving()) {
            let [(row, _), (depth, weight)] = window.terms;
            if substitution.names(row) || substitution.names(depth) {
                continue;
            }
            let sum = window.terms.map(|(var, weight)| Index::from(var) * weight);
            let sum = sum[0].clone() + &sum[1];
            let (low, high) = sum.range();
            let var = Var { id: row.id, extent: high - low + 1 };
            let (row_share, depth_share) = bezout(window.terms[0].1, weight);
            substitution.insert(row, (Index::from(var) + low) * row_share);
            substitution.insert(depth, (Index::from(var) + low) * depth_share);
            axes.retain(|axis| axis.0 != row && axis.0 != depth);
            axes.push((var, sum + -low, operand.stride(depth) / weight.abs()));
        }
        axes.sort_by_key(|axis| -axis.2);
        let axes = axes.into_iter().map(|(var, place, _)| (var, place)).collect();
        Self { operand: operand.id, axes, substitution }
    }

    /// An operand with the depth of each of its rows or columns, its `side`, consecutive.
    pub fn by_depth(product: &Product, operand: &Operand, side: &[Var]) -> Self {
        let vars = [&product.batch[..], side, &product.depth].concat();
        let axes = vars.into_iter().map(|var| (var, var.into())).collect();
        Self { operand: operand.id, axes, substitution: Substitution::default() }
    }

    /// The same copy, with one more variable as its fastest.
    pub fn ending_in(mut self, var: Var) -> Self {
        self.axes.push((var, var.into()));
        self
    }

    pub fn elements(&self) -> i64 {
        points(&self.vars())
    }

    fn vars(&self) -> Vec<Var> {
        self.axes.iter().map(|axis| axis.0).collect()
    }

    /// The nest that fills the copy, and the load that the product finds its operand by.
    pub fn fill(&self, original: &Nest, dtype: DType, context: &mut Context) -> (Nest, Load) {
        let buffer = context.temporary(self.elements() as usize * dtype.bytes());
        let mut fill = Nest { outer: self.vars(), ..Nest::default() };
        let roots = [self.operand];
        let imported = fill.exprs.import(&original.exprs, &roots, &self.substitution, Exprs::add);
        let value = fill.exprs.add(Expr::Convert(dtype, imported.id(self.operand)));
        fill.stores.push(Store { buffer, index: Index::row_major(&fill.outer), value });

        let index =
            self.axes.iter().fold(Index::from(0), |flat, (var, place)| flat * var.extent + place);
        (with_long_runs(&fill).unwrap_or(fill), Load { buffer, dtype, index, guard: Vec::new() })
    }

    /// The launches that fill the copy, and then those of the product, by `chosen` or else by its
    /// first candidate.
    pub fn schedule(
        &self,
        product: &Product,
        chosen: Option<&cpu::Schedule>,
        cpu: &Cpu,
        context: &mut Context,
    ) -> Vec<Job> {
        let [fill, rest] = self.nests(product, context);
        let mut jobs = schedule(&fill, cpu, context);
        jobs.extend(match chosen {
            Some(chosen) => cpu::emit(&rest, cpu, chosen, context),
            None => schedule(&rest, cpu, context),
        });
        jobs
    }

    /// The nest that fills the copy, and the product, which now reads it.
    pub fn nests(&self, product: &Product, context: &mut Context) -> [Nest; 2] {
        let original = product.nest;
        let (fill, load) = self.fill(original, product.dtype(), context);
        let side = original
            .exprs
            .reduction(product.reduce)
            .operands
            .iter()
            .position(|&id| original.exprs.unpacked(id) == self.operand);
        let rest = original.rewritten(&Substitution::default(), |exprs, mut expr| {
            if let (Expr::Reduce(reduction), Some(side)) = (&mut expr, side) {
                let copy = exprs.add(Expr::Load(load.clone().into()));
                reduction.operands[side] = match exprs[reduction.operands[side]] {
                    Expr::Packed(part, _) => exprs.add(Expr::Packed(part, copy)),
                    _ => copy,
                };
            }
            exprs.add(expr)
        });
        [fill, rest].map(tidy)
    }
}

pub fn schedule_all(nests: Vec<Nest>, cpu: &Cpu, context: &mut Context) -> Vec<Job> {
    nests.into_iter().flat_map(|nest| schedule(&tidy(nest), cpu, context)).collect()
}

/// Two variables that an operand depends on only through their weighted sum, which has fewer
/// values than they have points. The weights have no common factor.
struct Window {
    terms: [(Var, i64); 2],
}

impl Window {
    fn between(operand: &Operand, first: Var, second: Var) -> Option<Self> {
        let indices = operand.indices();
        let mut scales = None;
        for index in &indices {
            index.visit(None, &mut |index, _| {
                let pair = (scale(index, first), scale(index, second));
                scales = scales.or((pair.0 != 0 && pair.1 != 0).then_some(pair));
            });
        }
        let (x, y) = scales?;
        let common = gcd(x.abs(), y.abs()) * x.signum();
        let window = Self { terms: [(first, x / common), (second, y / common)] };
        let [first, second] = window.terms;
        (window.saving() > 0 && in_proportion(indices, first, second)).then_some(window)
    }

    fn saving(&self) -> i64 {
        let reach = self.terms.iter().map(|(var, weight)| (var.extent - 1) * weight.abs());
        self.terms[0].0.extent * self.terms[1].0.extent - reach.sum::<i64>() - 1
    }
}

/// The multiples of two coprime numbers that add up to one.
fn bezout(x: i64, y: i64) -> (i64, i64) {
    if y.abs() == 1 {
        return (0, y);
    }
    let (of_y, of_rest) = bezout(y, x % y);
    (of_rest, of_y - x / y * of_rest)
}

/// The launches that `emit` makes of a product. If there are `shares`, the product that it is given
/// only stores its sums, by the variable that counts those, and later launches finish them.
pub fn in_shares(
    product: &Product,
    shares: Option<i64>,
    (cpu, context): (&Cpu, &mut Context),
    emit: impl FnOnce(&Product, Option<Var>, &mut Context) -> Vec<Job>,
) -> Option<Vec<Job>> {
    let Some(shares) = shares else { return Some(emit(product, None, context)) };
    // The sums are stored in the order of the tiles.
    let layout = [&product.batch[..], &product.rows, &product.columns].concat();
    let SplitK { partial, part, total } = SplitK::new(product.nest, shares, &layout, context)?;
    let mut jobs = emit(&Product { nest: &partial, ..product.clone() }, Some(part), context);
    jobs.extend(schedule(&tidy(total), cpu, context));
    Some(jobs)
}

/// Joins a few channels with the axis before them, so that whole vectors are copied.
pub fn with_long_runs(nest: &Nest) -> Option<Nest> {
    let [.., slow, fast] = nest.outer[..] else { return None };
    let indices = nest.accesses().map(|(index, _)| index).collect_vec();
    if fast.extent >= 16 || !in_proportion(indices, (slow, fast.extent), (fast, 1)) {
        return None;
    }
    let joined = Index::from(Var { id: slow.id, extent: slow.extent * fast.extent });
    let parts = [(slow, joined.div(fast.extent)), (fast, joined.rem(fast.extent))];
    Some(nest.substituted(&Substitution::from_iter(parts)))
}

fn tidy(mut nest: Nest) -> Nest {
    nest.prune();
    nest.normalize();
    nest
}
