//! Lowers reductions, scans, windows and products.

use std::sync::Arc;

use itertools::{Itertools, izip};
use millstream_graph::{
    BinaryOp, Convolution, DType, Dot, Error, Graph, Monoid, Node, NodeId, Op, Result, WindowAxis,
};
use millstream_kernel::index::{Index, Var};

use super::{InMemory, Kind, Lowerer, Results};
use crate::nest::{BufferId, Combiner, Expr, ExprId, Function, Nest, Reduction, Substitution};

/// The most nodes in a combiner, which bounds the depth of the recursion that lowers it.
const COMBINER_LIMIT: usize = 2000;

/// What a reduction starts from and how it goes on.
struct Accumulation {
    combiner: Combiner,
    /// The node's own initial values, in the types of the accumulators.
    initial: Vec<ExprId>,
}

impl Lowerer<'_> {
    pub(super) fn reduction(&mut self, id: NodeId, at: &[Index]) -> Result<Results> {
        let node = self.graph.node(id);
        let accumulation = self.accumulation(node)?;
        let extents = self.reduced_extents(node);
        let has_loops = self.placements.get(id.index()).is_some_and(|own| own.kind == Kind::Loops);
        let totals = if has_loops {
            let (vars, term) = self.loops(&extents)?;
            let operands = self.term(node, &accumulation, at, &term)?;
            self.reduce(accumulation, vars, operands, false)
        } else {
            let mut totals = accumulation.initial.clone();
            let terms = extents.iter().map(|&extent| (0..extent as i64).map(Index::from));
            for term in terms.multi_cartesian_product() {
                let operands = self.term(node, &accumulation, at, &term)?;
                totals = self.apply(&accumulation.combiner, &totals, &operands);
            }
            totals
        };
        Ok(self.in_result_types(node, &totals))
    }

    pub(super) fn scan(mut self, id: NodeId, results: &[BufferId]) -> Result<Nest> {
        let node = self.graph.node(id);
        let Op::Scan { axis, reverse, .. } = node.op else { unreachable!("not a scan") };
        let shape = &node.types[0].shape;
        let (vars, mut at) = self.loops(shape)?;
        let (along, outer): (Vec<Var>, _) =
            vars.into_iter().partition(|&var| at[axis] == var.into());
        if reverse {
            at[axis] = Index::from(shape[axis] as i64 - 1) - &at[axis];
        }
        let accumulation = self.accumulation(node)?;
        let operands = self.values(&node.inputs[..results.len()], &at)?;
        let operands = self.like(&operands, &accumulation.initial);
        let totals = match along.is_empty() {
            true => self.apply(&accumulation.combiner, &accumulation.initial, &operands),
            false => self.reduce(accumulation, along, operands, true),
        };
        let values = self.in_result_types(node, &totals);
        Ok(self.finish(outer, results, &Index::flatten(&at, shape), &values))
    }

    pub(super) fn combiner(&self, region: &Graph) -> Result<Combiner> {
        if let Some(monoid) = Monoid::of(region) {
            return Ok(Combiner::Monoid(monoid));
        }
        if region.nodes().len() > COMBINER_LIMIT {
            return Err(Error::Unsupported(format!("a combiner of over {COMBINER_LIMIT} ops")));
        }
        let memory = InMemory::default();
        let mut inside = Lowerer::new(region, &[], &memory);
        // In order, so that the scalars, which are nearly all, take no recursion.
        for id in region.ids().filter(|&id| region.node(id).types.iter().all(|ty| ty.rank() == 0)) {
            inside.values(&region.results(id).collect_vec(), &[])?;
        }
        let results = inside.values(&region.outputs, &[])?;
        Ok(Combiner::General(Arc::new(Function { exprs: inside.exprs, results })))
    }

    fn accumulation(&mut self, node: &Node) -> Result<Accumulation> {
        let (result, operand) = (node.types[0].dtype, self.graph.dtype(node.inputs[0]));
        let precision = match &node.op {
            Op::Dot(dot) => dot.precision,
            Op::Convolution(convolution) => convolution.precision,
            op => {
                let combiner = self.combiner(op.regions()[0])?;
                let mut initial = self.values(&node.inputs[node.types.len()..], &[])?;
                if let Combiner::Monoid(Monoid::Add | Monoid::Multiply) = combiner {
                    initial[0] = self.converted(initial[0], result.accumulator());
                }
                return Ok(Accumulation { combiner, initial });
            }
        };
        let keeps_operands = result.is_float() && result.accumulator().bits() >= operand.bits();
        let dtype = if operand.is_float() && !keeps_operands { operand } else { result };
        let initial = vec![self.zero(dtype.accumulator())];
        Ok(Accumulation { combiner: Combiner::Products(precision), initial })
    }

    fn reduced_extents(&self, node: &Node) -> Vec<usize> {
        let along = |axes: &[usize]| {
            axes.iter().map(|&axis| self.graph.shape(node.inputs[0])[axis]).collect()
        };
        let sizes = |window: &[WindowAxis]| window.iter().map(|axis| axis.size).collect_vec();
        match &node.op {
            Op::Reduce { axes, .. } => along(&axes.iter().copied().sorted().collect_vec()),
            Op::Dot(dot) => along(&dot.lhs_contract),
            Op::ReduceWindow { window, .. } => sizes(window),
            Op::Convolution(convolution) => {
                let features = self.graph.shape(node.inputs[1])[convolution.filter.feature];
                [sizes(&convolution.window), vec![features]].concat()
            }
            _ => unreachable!("not a reduction"),
        }
    }

    /// The operands at position `term` of the reduction for the result at `at`.
    fn term(
        &mut self,
        node: &Node,
        accumulation: &Accumulation,
        at: &[Index],
        term: &[Index],
    ) -> Result<Vec<ExprId>> {
        let (tensors, initial) = node.inputs.split_at(node.types.len());
        let operands = match &node.op {
            Op::Dot(dot) => return self.factors_of_dot(node, dot, at, term),
            Op::Convolution(convolution) => {
                return self.factors_of_window(node, convolution, at, term);
            }
            Op::Reduce { axes, .. } => {
                let rank = at.len() + term.len();
                let (reduced, kept): (Vec<usize>, Vec<usize>) =
                    (0..rank).partition(|axis| axes.contains(axis));
                self.values(tensors, &arranged(&[(&reduced, term), (&kept, at)]))?
            }
            Op::ReduceWindow { window, .. } => {
                let spread = izip!(window, at, term)
                    .map(|(axis, at, tap)| slid(axis, at, tap))
                    .collect_vec();
                let operands = tensors.iter().zip(initial).map(|(&tensor, &fill)| {
                    // The initial value counts once, however much of the window is padding.
                    let fill = match accumulation.combiner {
                        Combiner::Monoid(monoid) => self.identity(monoid, self.graph.dtype(fill)),
                        _ => self.value(fill, &[])?,
                    };
                    self.padded(tensor, spread.clone(), fill)
                });
                operands.collect::<Result<_>>()?
            }
            _ => unreachable!("not a reduction"),
        };
        Ok(self.like(&operands, &accumulation.initial))
    }

    fn factors_of_dot(
        &mut self,
        node: &Node,
        dot: &Dot,
        at: &[Index],
        term: &[Index],
    ) -> Result<Vec<ExprId>> {
        let (lhs, rhs) = (node.inputs[0], node.inputs[1]);
        let lhs_free = dot.lhs_free(self.graph.shape(lhs).len());
        let rhs_free = dot.rhs_free(self.graph.shape(rhs).len());
        let (batch, free) = at.split_at(dot.lhs_batch.len());
        let (left, right) = free.split_at(lhs_free.len());
        let left =
            arranged(&[(&dot.lhs_batch, batch), (&lhs_free, left), (&dot.lhs_contract, term)]);
        let right =
            arranged(&[(&dot.rhs_batch, batch), (&rhs_free, right), (&dot.rhs_contract, term)]);
        Ok(vec![self.value(lhs, &left)?, self.value(rhs, &right)?])
    }

    fn factors_of_window(
        &mut self,
        node: &Node,
        convolution: &Convolution,
        at: &[Index],
        term: &[Index],
    ) -> Result<Vec<ExprId>> {
        let Convolution { window, input, filter, output, .. } = convolution;
        let (taps, channel) = (&term[..window.len()], &term[window.len()]);
        let (shape, feature) = (&node.types[0].shape, &at[output.feature]);
        let group = |groups: usize| feature.div((shape[output.feature] / groups) as i64);
        let channels = self.graph.shape(node.inputs[1])[filter.feature] as i64;

        let mut spread = vec![(Index::from(0), 1); shape.len()];
        spread[input.batch].0 =
            group(convolution.batch_groups) * shape[output.batch] as i64 + &at[output.batch];
        spread[input.feature].0 = group(convolution.feature_groups) * channels + channel;
        let mut weight = vec![Index::from(0); shape.len()];
        (weight[filter.batch], weight[filter.feature]) = (feature.clone(), channel.clone());
        for (axis, (window, tap)) in window.iter().zip(taps).enumerate() {
            spread[input.spatial[axis]] = slid(window, &at[output.spatial[axis]], tap);
            weight[filter.spatial[axis]] = match window.reversed {
                true => Index::from(window.size as i64 - 1) - tap,
                false => tap.clone(),
            };
        }
        let zero = self.zero(self.graph.dtype(node.inputs[0]));
        Ok(vec![self.padded(node.inputs[0], spread, zero)?, self.value(node.inputs[1], &weight)?])
    }

    /// A loop over `vars`. A monoid starts from its identity, and takes in the initial value once.
    fn reduce(
        &mut self,
        Accumulation { combiner, initial }: Accumulation,
        vars: Vec<Var>,
        operands: Vec<ExprId>,
        running: bool,
    ) -> Vec<ExprId> {
        let start = match combiner {
            Combiner::Monoid(monoid) => vec![self.identity(monoid, self.exprs.dtype(initial[0]))],
            _ => initial.clone(),
        };
        let reduction = Reduction {
            vars,
            operands,
            initial: start.clone(),
            combiner: combiner.clone(),
            running,
        };
        let reduce = self.add(Expr::Reduce(reduction.into()));
        let totals = (0..start.len())
            .map(|position| self.add(Expr::Reduced(reduce, position)))
            .collect_vec();
        if start == initial { totals } else { self.apply(&combiner, &initial, &totals) }
    }

    /// One step of a reduction, written out.
    fn apply(
        &mut self,
        combiner: &Combiner,
        totals: &[ExprId],
        operands: &[ExprId],
    ) -> Vec<ExprId> {
        let dtype = self.exprs.dtype(totals[0]);
        match combiner {
            Combiner::Monoid(monoid) => {
                // Adding zero is not idle: it turns a negative zero positive.
                if *monoid != Monoid::Add && totals[0] == self.identity(*monoid, dtype) {
                    return operands.to_vec();
                }
                vec![self.add(Expr::Binary(monoid.op(), totals[0], operands[0]))]
            }
            Combiner::Products(_) => {
                let [x, y] = [0, 1].map(|side| self.converted(operands[side], dtype));
                if dtype.is_float() {
                    return vec![self.add(Expr::Fma(x, y, totals[0]))];
                }
                let product = self.add(Expr::Binary(BinaryOp::Multiply, x, y));
                vec![self.add(Expr::Binary(BinaryOp::Add, totals[0], product))]
            }
            Combiner::General(function) => {
                let (arguments, same) = ([totals, operands].concat(), Substitution::default());
                let imported =
                    self.exprs.import(&function.exprs, &function.results, &same, |exprs, expr| {
                        match expr {
                            Expr::Operand(_, position) => arguments[position],
                            other => exprs.add(other),
                        }
                    });
                function.results.iter().map(|&result| imported.id(result)).collect()
            }
        }
    }

    fn identity(&mut self, monoid: Monoid, dtype: DType) -> ExprId {
        self.add(Expr::Constant(dtype, monoid.identity(dtype).bits(0) as u64))
    }

    /// Converts constants here, so that an identity is still recognised afterwards.
    fn converted(&mut self, value: ExprId, to: DType) -> ExprId {
        match self.exprs[value] {
            Expr::Constant(from, bits) if from != to => {
                let number = millstream_graph::Scalar::from_bits(from, bits.into());
                self.add(Expr::Constant(
                    to,
                    millstream_graph::Literal::scalar(to, number).bits(0) as u64,
                ))
            }
            _ => self.add(Expr::Convert(to, value)),
        }
    }

    fn like(&mut self, values: &[ExprId], models: &[ExprId]) -> Vec<ExprId> {
        let pairs = values.iter().zip(models);
        pairs.map(|(&value, &model)| self.converted(value, self.exprs.dtype(model))).collect()
    }

    fn in_result_types(&mut self, node: &Node, totals: &[ExprId]) -> Results {
        totals.iter().zip(&node.types).map(|(&total, ty)| self.converted(total, ty.dtype)).collect()
    }
}

/// Where a tap of a window falls in its padded and dilated input, and that dilation.
fn slid(axis: &WindowAxis, at: &Index, tap: &Index) -> (Index, usize) {
    let start = at.clone() * axis.stride as i64 + -axis.pad_low;
    (start + &(tap.clone() * axis.window_dilation as i64), axis.base_dilation)
}

/// A position made of parts, each with the axes that it goes to.
fn arranged(parts: &[(&[usize], &[Index])]) -> Vec<Index> {
    let pairs = parts.iter().flat_map(|(axes, indices)| axes.iter().zip(*indices));
    pairs.sorted_by_key(|(axis, _)| **axis).map(|(_, index)| index.clone()).collect()
}
