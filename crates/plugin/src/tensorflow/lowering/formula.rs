//! An elementwise op is lowered once, for one element. Its program for any shapes follows from that.

use itertools::Itertools;
use millstream_compiler::passes::{remove_dead_code, simplify};
use millstream_graph::{Dims, Graph, Program, TensorType};

use super::Lowered;
use crate::tensorflow::api::{Failure, Result};
use crate::tensorflow::ops::Elementwise;

pub struct Formula {
    program: Program,
    kind: Elementwise,
}

impl Formula {
    /// Takes the op as it was lowered for scalars.
    pub fn new(Lowered { mut program, baked, .. }: Lowered, kind: Elementwise) -> Result<Self> {
        if !baked.is_empty() {
            return Err(Failure::internal("XLA takes an operand as a constant"));
        }
        program.graph = remove_dead_code(simplify(program.graph)?)?;
        Ok(Self { program, kind })
    }

    /// Nothing, if the shapes do not fit together.
    pub fn applied_to(&self, types: &[TensorType]) -> Option<Lowered> {
        let shape = match self.kind {
            Elementwise::SameShape => {
                types.iter().map(|ty| &ty.shape).all_equal_value().ok()?.clone()
            }
            Elementwise::Broadcasting => broadcast_shape(types)?,
        };
        let mut graph = Graph::new();
        let parameters = types.iter().map(|ty| graph.parameter(ty.clone())).collect_vec();
        let spread = |parameter| {
            let axes = (shape.len() - graph.ty(parameter).rank()..shape.len()).collect_vec();
            graph.broadcast(parameter, &shape, &axes)
        };
        let operands: Vec<_> = parameters.into_iter().map(spread).try_collect().ok()?;
        graph.outputs =
            vec![millstream_import::map(&mut graph, &operands, &self.program.graph).ok()?];
        Some(Lowered {
            program: Program { name: self.program.name.clone(), graph, donated: Vec::new() },
            results: 1,
            parameters: (0..types.len()).collect(),
            baked: Vec::new(),
        })
    }
}

/// By NumPy's rule.
fn broadcast_shape(types: &[TensorType]) -> Option<Dims> {
    let mut shape = Dims::from_elem(1, types.iter().map(TensorType::rank).max()?);
    for ty in types {
        for (whole, &size) in shape.iter_mut().rev().zip(ty.shape.iter().rev()) {
            match (*whole, size) {
                (_, 1) => {}
                (1, _) => *whole = size,
                _ if *whole != size => return None,
                _ => {}
            }
        }
    }
    Some(shape)
}
