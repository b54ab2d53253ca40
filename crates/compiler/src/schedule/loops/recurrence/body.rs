//! Sees a loop's body as work on a matrix of places, each of which keeps to its own elements,
//! with products by fixed matrices as the only traffic between them.

use itertools::Itertools;
use millstream_graph::DType;
use millstream_kernel::index::{Index, Var, gcd};

use crate::nest::{BufferId, Expr, Nest, Store, Substitution};
use crate::schedule::gpu::matmul::Problem;
use crate::schedule::loops::ownership::dealt_to_lanes;
use crate::schedule::loops::slots::Slots;

/// The most points of one nest that a place takes, such as a cell's gates.
const MOST_POINTS: i64 = 8;
const MOST_EXPRS: usize = 4_000;

pub struct Body {
    pub row: Var,
    pub unit: Var,
    /// Their variables are `row` and `unit`, or none.
    pub nests: Vec<Nest>,
    pub products: Vec<Product>,
    pub slots: Slots,
}

/// A product whose right operand the loop does not change.
pub struct Product {
    pub problem: Problem,
    /// The position of the nest that computes the left operand. The next one takes the sums.
    pub position: usize,
    /// The slots of a place's share of the left operand, and of the sums: one from each block of as
    /// many columns as there are units.
    pub inputs: Vec<usize>,
    pub sums: Vec<usize>,
}

impl Body {
    pub fn of(body: &[Nest]) -> Option<Self> {
        let is_written = |id| body.iter().flat_map(|nest| &nest.stores).any(|it| it.buffer == id);
        let (mut nests, mut products) = (Vec::new(), Vec::new());
        for nest in body {
            nest.fits_32_bits().then_some(())?;
            if nest.is_pointwise() {
                nests.push(nest.clone());
                continue;
            }
            let problem =
                nest.contraction().and(Problem::of(nest)).filter(Problem::suits_tensor_cores)?;
            let right = nest.exprs.needed(&[problem.operands[1].value], |_| false);
            let changes = |id| matches!(&nest.exprs[id], Expr::Load(it) if is_written(it.buffer));
            (problem.batch.0.is_empty() && !right.into_iter().any(changes)).then_some(())?;
            products.push((problem.clone(), nests.len()));
            nests.extend(around(nest, &problem, nests.len()));
        }

        let rows = products.iter().map(|it| it.0.m.extent() as i64).all_equal_value().ok()?;
        let wide = nests.iter().map(Nest::rows).filter(|&points| points % rows == 0);
        let units = wide.fold(0, |units, points| gcd(units, points / rows));
        let (row, unit) = (Var { id: 0, extent: rows }, Var { id: 1, extent: units });
        (units > 1).then_some(())?;
        let nests: Vec<_> = nests.iter().map(|it| along(it, row, unit)).collect::<Option<_>>()?;
        (nests.iter().map(|nest| nest.exprs.len()).sum::<usize>() <= MOST_EXPRS).then_some(())?;
        let slots = Slots::of(&nests, &[row, unit])?;

        let slots_of = |position: usize, columns: usize| -> Option<Vec<usize>> {
            let own = Index::from(row) * columns as i64 + &unit.into();
            let firsts = (0..columns as i64).step_by(units as usize);
            firsts.map(|first| slots.position(passing(position), &(own.clone() + first))).collect()
        };
        let products = products.into_iter().map(|(problem, position)| {
            let inputs = slots_of(position, problem.k.extent())?;
            let sums = slots_of(position + 1, problem.n.extent())?;
            Some(Product { problem, position, inputs, sums })
        });
        Some(Self { row, unit, products: products.collect::<Option<_>>()?, nests, slots })
    }
}

/// A buffer that is only ever in registers.
fn passing(position: usize) -> BufferId {
    BufferId(u32::MAX - position as u32)
}

/// The pointwise nests that come before and after a product's sums.
fn around(nest: &Nest, problem: &Problem, position: usize) -> [Nest; 2] {
    let [inputs, results] = [&problem.k, &problem.n].map(|it| [&problem.m.0[..], &it.0].concat());
    let mut before = Nest { outer: inputs, ..nest.clone() };
    let value = before.exprs.add(Expr::Convert(DType::F32, problem.operands[0].value));
    let index = Index::row_major(&before.outer);
    before.stores = vec![Store { buffer: passing(position), index, value }];

    let (buffer, index) = (passing(position + 1), Index::row_major(&results));
    let sum = Expr::load(buffer, DType::F32, index.clone());
    let mut after = nest.rewritten(&Substitution::default(), |exprs, expr| match expr {
        Expr::Reduced(..) => exprs.add(sum.clone()),
        other => exprs.add(other),
    });
    // Storing the sums again is what makes them slots.
    let value = after.exprs.add(sum);
    after.stores.push(Store { buffer, index, value });
    [before.pruned(), Nest { outer: results, ..after }.pruned()]
}

/// The nest with all of a place's points written out. A small one is the same at every place.
fn along(nest: &Nest, row: Var, unit: Var) -> Option<Nest> {
    let places = row.extent * unit.extent;
    let is_common = nest.rows() % places != 0;
    let own = Var { id: 2, extent: nest.rows() / if is_common { 1 } else { places } };
    let layout = if is_common { vec![own] } else { vec![row, own, unit] };
    (own.extent <= MOST_POINTS).then(|| dealt_to_lanes(nest, &layout, own))
}
