//! Checks a whole graph, however it was put together.

use rustc_hash::FxHashSet;

use crate::{Error, Graph, Node, NodeId, Op, Program, Result, Value, infer};

/// Checks that each value is defined before it is used and has the type that its op gives it.
pub fn verify(graph: &Graph) -> Result<()> {
    verify_nested(graph, &mut FxHashSet::default())
}

impl Program {
    /// Checks the graph and the donations.
    pub fn verify(&self) -> Result<()> {
        verify(&self.graph)?;
        let mut seen = FxHashSet::default();
        for &(parameter, output) in &self.donated {
            let fault = if parameter >= self.graph.parameters().len() {
                "does not exist"
            } else if !seen.insert(parameter) {
                "is donated twice"
            } else if output.is_some_and(|output| output >= self.graph.outputs.len()) {
                "goes to an output that does not exist"
            } else {
                continue;
            };
            return Err(Error::Invalid(format!("donated parameter {parameter} {fault}")));
        }
        Ok(())
    }
}

/// `verified` keeps a region that many nodes share from being checked for each.
fn verify_nested(graph: &Graph, verified: &mut FxHashSet<*const Graph>) -> Result<()> {
    graph.extent.check()?;
    if !verified.insert(graph) {
        return Ok(());
    }
    for (id, node) in graph.ids().zip(graph.nodes()) {
        for region in node.op.regions() {
            verify_nested(region, verified)?;
        }
        verify_node(graph, id, node)
            .map_err(|error| Error::Invalid(format!("%{}: {error}", id.0)))?;
    }
    let is_parameter = |value: &Value| {
        graph.try_ty(*value).is_some() && matches!(graph.node(value.node).op, Op::Parameter(_))
    };
    if !graph.parameters().iter().all(is_parameter) {
        return Err(Error::Invalid("a parameter has no node".into()));
    }
    if graph.outputs.iter().any(|&output| graph.try_ty(output).is_none()) {
        return Err(Error::Invalid("an output is not defined".into()));
    }
    Ok(())
}

fn verify_node(graph: &Graph, id: NodeId, node: &Node) -> Result<()> {
    let fault = |fault: &str| Error::Invalid(format!("{}: {fault}", node.op.name()));
    if let Op::Parameter(position) = node.op {
        return match &node.types[..] {
            [ty] if graph.parameters().get(position) == Some(&id.result(0)) => ty.check(),
            _ => Err(fault("it is not among the graph's parameters")),
        };
    }
    let inputs = node.inputs.iter().map(|&input| graph.try_ty(input).filter(|_| input.node < id));
    let inputs: Vec<_> =
        inputs.collect::<Option<_>>().ok_or_else(|| fault("an input is not defined"))?;
    if infer(&node.op, &inputs)? != node.types {
        return Err(fault("its results have other types than its inputs give it"));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{DType, TensorType, UnaryOp};

    #[test]
    fn nodes_that_were_appended_unchecked_are_checked() {
        let mut graph = Graph::new();
        let input = graph.parameter(TensorType::new(DType::F32, &[2]));
        let result = graph.unary(UnaryOp::Exp, input).unwrap();
        assert_eq!(verify(&graph), Ok(()));

        let fault_after = |change: fn(&mut Node)| {
            let (mut graph, mut node) = (graph.clone(), graph.node(result.node).clone());
            change(&mut node);
            graph.append(node);
            verify(&graph).unwrap_err().to_string()
        };
        assert!(fault_after(|node| node.inputs[0].node = NodeId(2)).contains("not defined"));
        assert!(fault_after(|node| node.types[0].dtype = DType::F64).contains("other types"));
    }
}
