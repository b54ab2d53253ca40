//! Reading and building nodes: their attributes, and the types that their ops give them.

use std::sync::LazyLock;

use millstream_graph::{DType, Literal, Scalar};
use prost::Message;
use rustc_hash::FxHashMap;

use super::api;
use super::proto::{
    ArgDef, AttrValue, Dim, ListValue, NameAttrList, NodeDef, OpDef, OpList, ShapeProto,
    TensorProto,
};

/// TensorFlow's code for an element type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DataType(pub i32);

impl DataType {
    pub const INT32: Self = Self(3);
    pub const RESOURCE: Self = Self(20);
    pub const VARIANT: Self = Self(21);

    /// The types that the device computes with.
    #[rustfmt::skip]
    pub const NUMBERS: [(i32, DType); 15] = [
        (1, DType::F32), (2, DType::F64), (3, DType::I32), (4, DType::U8), (5, DType::I16),
        (6, DType::I8), (8, DType::C64), (9, DType::I64), (10, DType::Bool), (14, DType::Bf16),
        (17, DType::U16), (18, DType::C128), (19, DType::F16), (22, DType::U32), (23, DType::U64),
    ];

    pub fn of(dtype: DType) -> Self {
        Self(Self::NUMBERS.iter().find(|known| known.1 == dtype).map_or(0, |known| known.0))
    }

    pub fn dtype(self) -> Option<DType> {
        Self::NUMBERS.iter().find(|known| known.0 == self.0).map(|known| known.1)
    }

    /// By TensorFlow's convention a device keeps int32 tensors, which are mostly shapes, on the host.
    pub fn is_in_host_memory(self) -> bool {
        self == Self::INT32 || self.dtype().is_none()
    }
}

/// The definitions of the ops that TensorFlow had when the device was created.
pub fn definitions() -> &'static FxHashMap<String, OpDef> {
    static DEFINITIONS: LazyLock<FxHashMap<String, OpDef>> = LazyLock::new(|| {
        let list = OpList::decode(&api::serialized_ops()[..]).unwrap_or_default();
        list.ops.into_iter().map(|op| (op.name.clone(), op)).collect()
    });
    &DEFINITIONS
}

/// One input or output of a node.
#[derive(Clone, Copy)]
pub struct Port {
    pub data_type: DataType,
    /// The op's name for it, and its position in that argument's list.
    pub argument: (&'static str, usize),
}

impl NodeDef {
    pub fn new(name: impl Into<String>, op: &str, inputs: &[&str]) -> Self {
        let inputs = inputs.iter().map(|&input| input.into()).collect();
        Self { name: name.into(), op: op.into(), inputs, ..Self::default() }
    }

    pub fn constant(name: impl Into<String>, literal: &Literal) -> Self {
        let data_type = DataType::of(literal.ty().dtype);
        let dims = literal.ty().shape.iter().map(|&size| Dim { size: size as i64 }).collect();
        let (shape, contents) = (Some(ShapeProto { dims }), literal.dense_bytes().to_vec());
        let tensor = TensorProto { data_type: data_type.0, shape, contents, int32s: Vec::new() };
        let value = AttrValue { tensor: Some(tensor), ..AttrValue::default() };
        Self::new(name, "Const", &[]).with("dtype", data_type).with("value", value)
    }

    pub fn scalar(name: impl Into<String>, dtype: DType, value: impl Into<Scalar>) -> Self {
        Self::constant(name, &Literal::scalar(dtype, value))
    }

    pub fn with(mut self, name: &str, value: impl Into<AttrValue>) -> Self {
        self.attrs.insert(name.into(), value.into().encode_to_vec());
        self
    }

    /// All fields are absent if the attribute is.
    pub fn attr(&self, name: &str) -> AttrValue {
        let value = self.attrs.get(name).and_then(|bytes| AttrValue::decode(&bytes[..]).ok());
        value.unwrap_or_default()
    }

    pub fn data_type(&self, attr: &str) -> DataType {
        DataType(self.attr(attr).data_type.unwrap_or(0))
    }

    /// Empty if the op is unknown, as are calls of functions by name.
    pub fn input_ports(&self) -> Vec<Port> {
        definitions().get(&self.op).map_or_else(Vec::new, |op| self.ports(&op.inputs))
    }

    pub fn output_ports(&self) -> Vec<Port> {
        definitions().get(&self.op).map_or_else(Vec::new, |op| self.ports(&op.outputs))
    }

    pub fn is_call(&self) -> bool {
        let attrs = definitions().get(&self.op).map_or(&[][..], |op| &op.attrs);
        attrs.iter().any(|attr| attr.kind.contains("func"))
    }

    /// Whether it is there to raise an error.
    pub fn is_check(&self) -> bool {
        matches!(&*self.op, "Assert" | "CheckNumerics")
    }

    pub fn uses_variables(&self) -> bool {
        self.input_ports().iter().any(|port| port.data_type == DataType::RESOURCE)
    }

    fn ports(&self, arguments: &'static [ArgDef]) -> Vec<Port> {
        let ports = |argument: &'static ArgDef| {
            let ArgDef { name, data_type, type_attr, number_attr, type_list_attr } = argument;
            let codes = if type_list_attr.is_empty() {
                let count = self.attr(number_attr).int.unwrap_or(1);
                vec![self.attr(type_attr).data_type.unwrap_or(*data_type); count.max(0) as usize]
            } else {
                self.attr(type_list_attr).list.unwrap_or_default().data_types
            };
            let port =
                move |(code, place)| Port { data_type: DataType(code), argument: (name, place) };
            codes.into_iter().zip(0..).map(port)
        };
        arguments.iter().flat_map(ports).collect()
    }
}

/// Splits an input into a node's name and one of its outputs. A control input has none.
pub fn split_input(input: &str) -> (&str, Option<usize>) {
    match (input.strip_prefix('^'), input.rsplit_once(':')) {
        (Some(node), _) => (node, None),
        (None, Some((node, output))) => (node, Some(output.parse().unwrap_or(0))),
        (None, None) => (input, Some(0)),
    }
}

impl AttrValue {
    pub fn function(name: &str) -> Self {
        Self { function: Some(NameAttrList { name: name.into() }), ..Self::default() }
    }

    pub fn types(types: impl IntoIterator<Item = DataType>) -> Self {
        let data_types = types.into_iter().map(|data_type| data_type.0).collect();
        Self { list: Some(ListValue { data_types }), ..Self::default() }
    }
}

macro_rules! attr_from {
    ($($source:ty => $field:ident $convert:expr;)*) => {$(
        impl From<$source> for AttrValue {
            fn from(value: $source) -> Self {
                Self { $field: Some($convert(value)), ..Self::default() }
            }
        }
    )*};
}

attr_from! {
    DataType => data_type |value: DataType| value.0;
    DType => data_type |value| DataType::of(value).0;
    bool => bool bool::from;
    i64 => int i64::from;
    Vec<u8> => string Vec::from;
}
