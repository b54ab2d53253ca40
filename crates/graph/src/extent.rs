//! How large and how deep a graph is, with each region counted wherever it is used.
//!
//! Nodes may share a region, so a small graph can stand for one that no pass could walk. Each graph
//! keeps its extent as it grows, and so is refused before anything recurses into it.

use std::hash::{Hash, Hasher};

use crate::{Error, Op, Result};

/// How deeply regions may be nested.
pub const MAX_NESTING: usize = 128;
/// The most ops that a program may have, with its calls inlined and its regions written out.
pub const MAX_OPS: usize = 1 << 24;

/// It follows from a graph's nodes, so it has no part in equality.
#[derive(Clone, Copy, Debug, Default, Eq)]
pub(crate) struct Extent {
    ops: usize,
    depth: usize,
}

impl Extent {
    /// The extent after one more node.
    pub fn with(self, op: &Op) -> Self {
        let regions = op.regions().into_iter().map(|region| region.extent);
        regions.fold(Self { ops: self.ops.saturating_add(1), ..self }, |all, region| Self {
            ops: all.ops.saturating_add(region.ops),
            depth: all.depth.max(region.depth + 1),
        })
    }

    pub fn check(self) -> Result<()> {
        if self.depth > MAX_NESTING {
            return Err(Error::Invalid(format!("regions are nested more than {MAX_NESTING} deep")));
        }
        if self.ops > MAX_OPS {
            return Err(Error::Unsupported(format!("programs of over {MAX_OPS} ops")));
        }
        Ok(())
    }
}

impl PartialEq for Extent {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Hash for Extent {
    fn hash<H: Hasher>(&self, _: &mut H) {}
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use crate::{DType, Graph, Op, Result};

    /// Each level branches to the level below, in this many ways.
    fn nest(ways: usize, levels: usize) -> Result<Graph> {
        (0..levels).try_fold(Graph::new(), |inner, _| {
            let mut graph = Graph::new();
            let index = graph.scalar(DType::I32, 0);
            let inner = Arc::new(inner);
            graph.add_node(Op::Case { branches: vec![inner; ways] }, &[index])?;
            Ok(graph)
        })
    }

    #[test]
    fn shared_regions_cannot_hide_size_or_depth() {
        assert!(nest(1, 128).is_ok() && nest(2, 22).is_ok());
        assert!(nest(1, 100_000).unwrap_err().to_string().contains("nested more than 128"));
        assert!(nest(2, 100).unwrap_err().to_string().contains("over 16777216 ops"));
    }
}
