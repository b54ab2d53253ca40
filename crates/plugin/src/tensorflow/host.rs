//! Runs a function with TensorFlow's own CPU kernels, on stand-ins for the device's variables.

use std::ffi::CString;

use itertools::Itertools;
use prost::Message;

use super::api::{EagerContext, Failure, Handle, Result, Tensor, c_string};
use super::body::{Bodies, Registered};
use super::node::DataType;
use super::proto::AttrValue;
use super::value::{Argument, Outcome, Value, on_host};

/// The name that asks for a variable that lives as long as its handle.
const ANONYMOUS: &[u8] = b"cd2c89b7-88b7-44c8-ad83-06c2a9158347";
/// A serialized `TensorShapeProto` of unknown rank.
const UNKNOWN_SHAPE: &[u8] = b"\x18\x01";

/// Arguments on TensorFlow's CPU device. Where the device uses host memory, nothing is copied.
pub struct Staged(Vec<Slot>);

enum Slot {
    Tensor(Handle),
    Variable(StandIn),
    /// The same variable as at an earlier position.
    Repeated(usize),
}

struct StandIn {
    handle: Handle,
    serialized_type: Vec<u8>,
    /// While this refers to the first value, TensorFlow updates a copy of it.
    original: Tensor,
}

impl Staged {
    pub fn new(arguments: &[Argument]) -> Result<Self> {
        let stage = |(position, argument): (usize, &Argument)| {
            Ok(match argument {
                Argument::Tensor(tensor) => Slot::Tensor(Handle::new(&on_host(tensor)?)?),
                Argument::Variable { first, .. } if *first != position => Slot::Repeated(*first),
                Argument::Variable { value, .. } => Slot::Variable(StandIn::new(on_host(value)?)?),
            })
        };
        arguments.iter().enumerate().map(stage).try_collect().map(Self)
    }

    pub fn handles(&self) -> Vec<&Handle> {
        (0..self.0.len()).map(|position| self.handle(position)).collect()
    }

    fn handle(&self, position: usize) -> &Handle {
        match &self.0[position] {
            Slot::Tensor(handle) | Slot::Variable(StandIn { handle, .. }) => handle,
            Slot::Repeated(first) => self.handle(*first),
        }
    }

    fn updates(&self) -> Result<Vec<(usize, Value)>> {
        let mut updates = Vec::new();
        for (position, slot) in self.0.iter().enumerate() {
            if let Slot::Variable(variable) = slot {
                let value = variable.read()?;
                if !value.is_same(&variable.original) {
                    updates.push((position, Value::Tensor(value)));
                }
            }
        }
        Ok(updates)
    }
}

impl StandIn {
    fn new(original: Tensor) -> Result<Self> {
        let context = EagerContext::get()?;
        let data_type = original.ty().map_or(DataType::VARIANT, |ty| DataType::of(ty.dtype));
        let serialized_type = AttrValue::from(data_type).encode_to_vec();
        let shape = AttrValue { shape: Some(UNKNOWN_SHAPE.into()), ..AttrValue::default() };
        let (shape, name) =
            (shape.encode_to_vec(), AttrValue::from(ANONYMOUS.to_vec()).encode_to_vec());
        let attrs = [(c"dtype", &serialized_type[..]), (c"shape", &shape), (c"shared_name", &name)];
        let handle = only(context.execute("VarHandleOp", &attrs, &[], 1)?)?;
        context.execute(
            "AssignVariableOp",
            &attrs[..1],
            &[&handle, &Handle::new(&original)?],
            0,
        )?;
        Ok(Self { handle, serialized_type, original })
    }

    fn read(&self) -> Result<Tensor> {
        let attrs = [(c"dtype", &self.serialized_type[..])];
        only(EagerContext::get()?.execute("ReadVariableOp", &attrs, &[&self.handle], 1)?)?.tensor()
    }
}

fn only(mut results: Vec<Handle>) -> Result<Handle> {
    results.pop().ok_or_else(|| Failure::internal("an op gave no result"))
}

pub struct HostFunction {
    callee: Callee,
    attrs: Vec<(CString, Vec<u8>)>,
    results: usize,
}

enum Callee {
    /// Run as the eager op that it is, so that it raises exactly what that does.
    Op(String),
    Graph(Registered),
}

impl HostFunction {
    pub fn new(bodies: &Bodies) -> Result<Self> {
        let results = bodies.main.results.len();
        if let ([node], []) = (&bodies.main.nodes[..], &bodies.loops[..]) {
            let attrs = node.attrs.iter().map(|(name, value)| (c_string(name), value.clone()));
            return Ok(Self {
                callee: Callee::Op(node.op.clone()),
                attrs: attrs.collect(),
                results,
            });
        }
        let mut bodies = bodies.clone();
        for body in bodies.loops.iter_mut().chain([&mut bodies.main]) {
            for node in body.nodes.iter_mut().filter(|node| node.op == "While") {
                *node = std::mem::take(node).with("_lower_using_switch_merge", true);
            }
        }
        // TensorFlow optimizes a function only if it is given a configuration.
        let attrs = vec![(c"config_proto".into(), AttrValue::from(Vec::new()).encode_to_vec())];
        Ok(Self { callee: Callee::Graph(Registered::new(&bodies)?), attrs, results })
    }

    pub fn call(&self, arguments: &[Argument]) -> Result<Outcome> {
        let staged = Staged::new(arguments)?;
        let name = match &self.callee {
            Callee::Op(name) => name,
            Callee::Graph(registered) => registered.name(),
        };
        let attrs = self.attrs.iter().map(|(name, value)| (&**name, &value[..])).collect_vec();
        let results = EagerContext::get()?.execute(name, &attrs, &staged.handles(), self.results);
        let value = |handle: &Handle| handle.tensor().map(Value::Tensor);
        let results = results.and_then(|handles| handles.iter().map(value).collect());
        Ok(Outcome { results, updates: staged.updates()? })
    }
}
