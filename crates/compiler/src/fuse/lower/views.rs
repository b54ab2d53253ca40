//! Lowers the ops that only say where an element comes from.

use millstream_graph::{BinaryOp, DType, Error, Node, Op, Result, Value};
use millstream_kernel::index::{Bound, Index};
use strum::IntoEnumIterator;

use super::{Lowerer, inside};
use crate::nest::{Expr, ExprId};

impl Lowerer<'_> {
    pub(super) fn view(&mut self, node: &Node, at: &[Index]) -> Result<ExprId> {
        let (ty, graph) = (&node.types[0], self.graph);
        let source = || graph.shape(node.inputs[0]);
        let from: Vec<Index> = match &node.op {
            Op::Parameter(position) => return Ok(self.add(Expr::Operand(ty.dtype, *position))),
            Op::Constant(literal) if literal.is_splat() => {
                return Ok(self.add(Expr::Constant(ty.dtype, literal.bits(0) as u64)));
            }
            Op::Iota { axis, .. } => return Ok(self.counter(&at[*axis], ty.dtype)),
            Op::Bitcast(_) => return self.bitcast(node, at),
            Op::Pad(axes) => {
                let shifted = at.iter().zip(axes).map(|(at, axis)| at.clone() + -axis.low);
                let spread = shifted.zip(axes.iter().map(|axis| axis.interior + 1)).collect();
                let fill = self.value(node.inputs[1], &[])?;
                return self.padded(node.inputs[0], spread, fill);
            }
            Op::Concatenate { axis } => return self.concatenation(node, *axis, at),
            Op::DynamicUpdateSlice => {
                let corner = self.corner(node.inputs[0], node.inputs[1], &node.inputs[2..])?;
                let shifted = at.iter().zip(&corner).map(|(at, start)| (at.clone() - start, 1));
                let fill = self.value(node.inputs[0], at)?;
                return self.padded(node.inputs[1], shifted.collect(), fill);
            }
            Op::Broadcast { axes, .. } => {
                let along = |(&axis, &size): (&usize, &usize)| match size {
                    1 => 0.into(),
                    _ => at[axis].clone(),
                };
                axes.iter().zip(source()).map(along).collect()
            }
            Op::Reshape(_) => reshape(at, &ty.shape, source()),
            Op::Transpose(permutation) => {
                let mut from = at.to_vec();
                permutation.iter().zip(at).for_each(|(&axis, at)| from[axis] = at.clone());
                from
            }
            Op::Reverse(axes) => {
                let mut from = at.to_vec();
                for &axis in axes {
                    from[axis] = Index::from(ty.shape[axis] as i64 - 1) - &at[axis];
                }
                from
            }
            Op::Slice(axes) => {
                let pairs = at.iter().zip(axes);
                pairs
                    .map(|(at, axis)| at.clone() * axis.stride as i64 + axis.start as i64)
                    .collect()
            }
            Op::DynamicSlice(sizes) => {
                let corner = self.starts(source(), sizes, &node.inputs[1..])?;
                corner.into_iter().zip(at).map(|(start, at)| start + at).collect()
            }
            op => return Err(Error::Unsupported(format!("{} of {ty} in a kernel", op.name()))),
        };
        self.value(node.inputs[0], &from)
    }

    /// Reads a value whose elements stand the given distance apart along each axis, with `fill`
    /// between and around them.
    pub(super) fn padded(
        &mut self,
        value: Value,
        spread: Vec<(Index, usize)>,
        fill: ExprId,
    ) -> Result<ExprId> {
        let at: Vec<Index> = spread.iter().map(|(at, gap)| at.div(*gap as i64)).collect();
        let mut bounds = inside(&at, self.graph.shape(value));
        let gaps = spread.iter().filter(|(_, gap)| *gap > 1);
        bounds.extend(gaps.map(|(at, gap)| Bound::new(at.rem(*gap as i64), 1)));
        if bounds.iter().any(|bound| bound.decided() == Some(false)) {
            return Ok(fill);
        }
        let element = self.value(value, &at)?;
        Ok(self.choose(bounds, element, fill))
    }

    fn concatenation(&mut self, node: &Node, axis: usize, at: &[Index]) -> Result<ExprId> {
        let (mut start, mut chosen) = (0, None);
        for &piece in &node.inputs {
            let size = self.graph.shape(piece)[axis] as i64;
            let mut from = at.to_vec();
            from[axis] = at[axis].clone() + -start;
            let bound = Bound::new(from[axis].clone(), size);
            start += size;
            if bound.decided() != Some(false) {
                let element = self.value(piece, &from)?;
                chosen = Some(
                    chosen.map_or(element, |earlier| self.choose(vec![bound], element, earlier)),
                );
            }
        }
        Ok(chosen.unwrap_or_else(|| self.zero(node.types[0].dtype)))
    }

    /// An index as a number of any type.
    fn counter(&mut self, index: &Index, dtype: DType) -> ExprId {
        let (low, high) = index.range();
        let wide = if low.abs().max(high.abs()) < 1 << 30 { DType::I32 } else { DType::I64 };
        let value = self.add(Expr::Index(wide, index.clone().into()));
        self.add(Expr::Convert(dtype, value))
    }

    /// Between types of one width, or to or from a type narrower than a byte, low bits first.
    fn bitcast(&mut self, node: &Node, at: &[Index]) -> Result<ExprId> {
        let (input, to) = (node.inputs[0], node.types[0].dtype);
        let from = self.graph.dtype(input);
        if from.bits() == to.bits() {
            let value = self.value(input, at)?;
            return Ok(self.add(Expr::Bitcast(to, value)));
        }
        let unsigned = |dtype: DType| {
            let found = DType::iter().find(|own| own.is_unsigned() && own.bits() == dtype.bits());
            found.ok_or_else(|| Error::Unsupported(format!("a bitcast from {from} to {to}")))
        };
        let (from_bits, to_bits) = (unsigned(from)?, unsigned(to)?);
        let bits = if let (true, Some((part, whole))) = (from.bits() > to.bits(), at.split_last()) {
            let value = self.value(input, whole)?;
            let value = self.add(Expr::Bitcast(from_bits, value));
            let shift = self.counter(&(part.clone() * to.bits() as i64), from_bits);
            let shifted = self.add(Expr::Binary(BinaryOp::ShiftRightLogical, value, shift));
            self.add(Expr::Convert(to_bits, shifted))
        } else {
            let mut whole = self.zero(to_bits);
            for part in 0..(to.bits() / from.bits()) as i64 {
                let value = self.value(input, &[at, &[part.into()]].concat())?;
                let value = self.add(Expr::Bitcast(from_bits, value));
                let value = self.add(Expr::Convert(to_bits, value));
                let shift = self.number(to_bits, part * from.bits() as i64);
                let shifted = self.add(Expr::Binary(BinaryOp::ShiftLeft, value, shift));
                whole = self.add(Expr::Binary(BinaryOp::Or, whole, shifted));
            }
            whole
        };
        Ok(self.add(Expr::Bitcast(to, bits)))
    }
}

/// Reshapes each run of axes that the two shapes have in common by itself, so that an index that is
/// out of range along one axis does not spill into the others.
fn reshape(at: &[Index], shape: &[usize], source: &[usize]) -> Vec<Index> {
    let mut from = Vec::with_capacity(source.len());
    let (mut start, mut elements) = (0, 1);
    for (axis, &size) in shape.iter().enumerate() {
        elements *= size;
        let rest = &source[from.len()..];
        let run = (1..=rest.len()).find(|&run| rest[..run].iter().product::<usize>() == elements);
        if let Some(run) = run.filter(|_| elements > 1) {
            let flat = Index::flatten(&at[start..=axis], &shape[start..=axis]);
            let ones = rest.iter().take_while(|&&size| size == 1).count();
            from.resize(from.len() + ones, 0.into());
            from.extend(flat.unflatten(&rest[ones..run]));
            (start, elements) = (axis + 1, 1);
        }
    }
    from.resize(source.len(), 0.into());
    from
}
