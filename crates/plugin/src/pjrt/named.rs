//! Options and attributes: values with names.

use super::abi::{Counted, List, Owned, Text, Versioned, text};

const STRING: i32 = 0;
const INTEGER: i32 = 1;
const INTEGER_LIST: i32 = 2;
const FLOAT: i32 = 3;

#[repr(C)]
pub struct Fields {
    name: Text,
    kind: i32,
    /// For a single number, the pointer's place holds the value.
    integers: List<i64>,
}

pub type NamedValue = Versioned<Fields>;

pub const fn list(name: &'static str, integers: &'static [i64]) -> NamedValue {
    let fields = Fields { name: text(name), kind: INTEGER_LIST, integers: List::of(integers) };
    Versioned::new(std::ptr::null(), fields)
}

#[derive(Clone, Copy)]
pub enum Value {
    Text(&'static str),
    Integer(usize),
    Float(f32),
}

fn named(&(name, value): &(&'static str, Value)) -> NamedValue {
    let number = |bits| List { start: std::ptr::without_provenance(bits), length: 1 };
    let (kind, integers) = match value {
        Value::Text(it) => (STRING, List { start: it.as_ptr().cast(), length: it.len() }),
        Value::Integer(it) => (INTEGER, number(it)),
        Value::Float(it) => (FLOAT, number(it.to_bits() as usize)),
    };
    Versioned::new(std::ptr::null(), Fields { name: text(name), kind, integers })
}

#[derive(Default)]
pub struct Attributes {
    values: Vec<(&'static str, Value)>,
    laid_out: Vec<NamedValue>,
}

// SAFETY: it never changes, and points only to static text.
unsafe impl Send for Attributes {}
// SAFETY: as above.
unsafe impl Sync for Attributes {}

impl Attributes {
    pub fn new(values: &[(&'static str, Value)]) -> Self {
        Self { values: values.into(), laid_out: values.iter().map(named).collect() }
    }

    pub fn list(&self) -> Counted<NamedValue> {
        Counted::of(&self.laid_out)
    }

    pub fn copy(&self) -> Owned<NamedValue> {
        self.values.iter().map(named).collect::<Vec<_>>().into()
    }
}

/// The integers in the option of this name, if there is one. Negative ones become huge.
///
/// # Safety
/// The list and what it points to must be valid.
pub unsafe fn integers(options: &List<NamedValue>, name: &str) -> Vec<usize> {
    // SAFETY: the caller's promise.
    unsafe {
        let mut options = options.get().iter().map(|option| &option.fields);
        match options.find(|option| option.name.get() == name.as_bytes()) {
            Some(Fields { kind: INTEGER, integers, .. }) => vec![integers.start.addr()],
            Some(Fields { kind: INTEGER_LIST, integers, .. }) => {
                integers.get().iter().map(|&value| value as usize).collect()
            }
            _ => Vec::new(),
        }
    }
}
