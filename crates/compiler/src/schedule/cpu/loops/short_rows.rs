//! Reduces short rows with one in each lane, so that no sum has to cross lanes. A vector's worth of rows
//! is first read along the rows, and turned in registers into a vector for each column.

use itertools::Itertools;
use millstream_kernel::index::Var;
use millstream_kernel::{Builder, Memory, Reg, scalar};

use crate::nest::{Expr, ExprId, Nest, Stage};
use crate::schedule::cpu::contraction::in_proportion;
use crate::schedule::cpu::lanes_below;
use crate::schedule::{Evaluator, Lanes, MOST_INTERLEAVED, Point, div_ceil};

const LONGEST_ROW: i64 = 48;
/// Each takes a square of shuffles, which is a lot of code.
const MOST_TURNED: usize = 3;
/// For each vector of a square: a load, its share of the shuffles, and a trip through memory.
const SQUARE_CYCLES: f64 = 5.0;

pub struct ShortRows {
    rows: Var,
    columns: Var,
    lanes: u16,
    turned: Vec<Turned>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Turned {
    id: ExprId,
    /// Whether one vector can run over several whole rows, so that no lane is idle.
    is_packed: bool,
}

impl ShortRows {
    /// `None` unless the stage reduces over one short variable, and would gather for lanes along `rows`.
    pub fn of(nest: &Nest, stage: &Stage, rows: Var, lanes: u16) -> Option<Self> {
        let &[columns] = &stage.inner[..] else { return None };
        (columns != rows && columns.extent <= LONGEST_ROW && lanes >= 4).then_some(())?;
        let exprs = &nest.exprs;
        let is_gathered = |&id: &ExprId| {
            matches!(&exprs[id], Expr::Load(load) if load.index.stride(columns) == Some(1)
                && load.index.stride(rows).is_some_and(|stride| stride.abs() > MOST_INTERLEAVED))
        };
        let cone = |id| exprs.needed(&[id], |id| matches!(exprs[id], Expr::Reduced(..)));
        let is_packed = |id| {
            let moves_as_one = |id: ExprId| {
                !matches!(exprs[id], Expr::Reduced(..))
                    && in_proportion(exprs[id].indices(), (rows, columns.extent), (columns, 1))
            };
            i64::from(lanes) % columns.extent == 0 && cone(id).into_iter().all(moves_as_one)
        };
        let operands = stage.reductions.iter().flat_map(|&id| &exprs.reduction(id).operands);
        let turned = operands.flat_map(|&operand| {
            let loads = cone(operand).into_iter().filter(is_gathered).collect_vec();
            if !loads.is_empty() && is_packed(operand) { vec![operand] } else { loads }
        });
        let turned =
            turned.unique().map(|id| Turned { id, is_packed: is_packed(id) }).collect_vec();
        (1..=MOST_TURNED).contains(&turned.len()).then_some(Self { rows, columns, lanes, turned })
    }

    /// Whether a load is only evaluated along the rows.
    pub fn covers(&self, nest: &Nest, load: ExprId) -> bool {
        let turned = self.turned.iter().map(|it| it.id).collect_vec();
        nest.exprs.needed(&turned, |_| false).contains(&load)
    }

    /// What turning adds for each column of a vector of rows.
    pub fn cycles(&self) -> f64 {
        let (lanes, columns) = (i64::from(self.lanes), self.columns.extent);
        let each = |turned: &Turned| match turned.is_packed {
            true => 1.0 + 0.5 * columns.ilog2() as f64,
            false => SQUARE_CYCLES * (div_ceil(columns, lanes) * lanes) as f64 / columns as f64,
        };
        self.turned.iter().map(each).sum()
    }

    /// Leaves the columns of the rows at this point in scratch memory.
    pub fn turn(&self, b: &mut Builder, evaluator: Evaluator, point: &Point) -> Vec<Memory> {
        let lanes = i64::from(self.lanes);
        let turn = |turned: &Turned| {
            let storage = scalar::storage(evaluator.exprs().dtype(turned.id));
            let memory = b.local(storage, (self.columns.extent * lanes) as usize);
            let columns = match turned.is_packed {
                true => self.unzipped(b, evaluator, point, turned.id),
                false => self.transposed(b, evaluator, point, turned.id),
            };
            for (column, vector) in (0..self.columns.extent).zip(columns) {
                let slot = b.int(evaluator.signature.index, column * lanes);
                b.store(memory, slot, vector, None);
            }
            memory
        };
        self.turned.iter().map(turn).collect()
    }

    /// Supplies what `turn` left for the column at this point.
    pub fn recall(
        &self,
        b: &mut Builder,
        evaluator: Evaluator,
        point: &mut Point,
        turned: &[Memory],
    ) {
        let slot = b.mul_int(point.get(self.columns), self.lanes.into());
        for (turned, &memory) in self.turned.iter().zip(turned) {
            let stored = b.load(memory, slot, self.lanes, None);
            evaluator.assume_stored(b, point, turned.id, stored);
        }
    }

    /// Each round moves the even elements before the odd ones.
    fn unzipped(
        &self,
        b: &mut Builder,
        evaluator: Evaluator,
        point: &Point,
        id: ExprId,
    ) -> Vec<Reg> {
        let (count, first) = (self.lanes, point.get(self.rows));
        let read = |vector: i64| {
            let row = b.add_int(first, vector * i64::from(count) / self.columns.extent);
            let left = is_ragged(point).then(|| {
                let end = b.int_like(row, self.rows.extent);
                let rows = b.sub(end, row);
                b.mul_int(rows, self.columns.extent)
            });
            self.read(b, evaluator, (&point.with(self.rows, row), 0), left, id)
        };
        let mut vectors = (0..self.columns.extent).map(read).collect_vec();
        for _ in 0..self.columns.extent.ilog2() {
            let halves = [0, 1].into_iter().cartesian_product(vectors.chunks(2));
            let pick = |(odd, pair): (u16, &[Reg])| {
                b.shuffle(pair[0], pair[1], (0..count).map(|lane| 2 * lane + odd))
            };
            vectors = halves.map(pick).collect();
        }
        vectors
    }

    fn transposed(
        &self,
        b: &mut Builder,
        evaluator: Evaluator,
        point: &Point,
        id: ExprId,
    ) -> Vec<Reg> {
        let (lanes, first) = (i64::from(self.lanes), point.get(self.rows));
        let square = |start: i64| {
            let left = self.columns.extent - start;
            let left = (left < lanes).then(|| b.int_like(first, left));
            let read = |line| {
                let row = b.add_int(first, line);
                let row = if is_ragged(point) { b.min_int(row, self.rows.extent - 1) } else { row };
                self.read(b, evaluator, (&point.with(self.rows, row), start), left, id)
            };
            let lines = (0..lanes).map(read).collect_vec();
            b.transpose(&lines)
        };
        (0..self.columns.extent).step_by(lanes as usize).flat_map(square).collect()
    }

    /// A vector along a row, from column `start`, of which only the first `left` lanes exist.
    fn read(
        &self,
        b: &mut Builder,
        evaluator: Evaluator,
        (row, start): (&Point, i64),
        left: Option<Reg>,
        id: ExprId,
    ) -> Reg {
        let (count, start) = (self.lanes, b.int(evaluator.signature.index, start));
        let mask = left.map(|left| lanes_below(b, left, count));
        let mut point = row.across(start, Lanes { var: self.columns, count, mask });
        let stored = evaluator.stored(b, &mut point, id);
        b.splat(stored, count)
    }
}

fn is_ragged(point: &Point) -> bool {
    point.lanes().is_some_and(|lanes| lanes.mask.is_some())
}
