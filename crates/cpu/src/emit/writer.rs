//! Prints LLVM instructions, one call for each.

use std::collections::BTreeSet;
use std::fmt::{Arguments, Display, Write};

use itertools::Itertools;

use super::value::{Element, Name, Ty, Value};

#[derive(Clone, Copy)]
pub(super) struct Label(u32);

impl Display for Label {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "%b{}", self.0)
    }
}

pub(super) struct Writer {
    text: String,
    next_name: u32,
    /// The block that is being written.
    pub block: Label,
    declarations: BTreeSet<String>,
}

impl Writer {
    pub fn new() -> Self {
        Self { text: String::new(), next_name: 0, block: Label(0), declarations: BTreeSet::new() }
    }

    pub fn finish(mut self) -> String {
        self.text.extend(self.declarations);
        self.text
    }

    /// A line that is not an instruction.
    pub fn line(&mut self, line: Arguments<'_>) {
        writeln!(self.text, "{line}").expect("a string grows");
    }

    pub fn effect(&mut self, instruction: Arguments<'_>) {
        self.line(format_args!("  {instruction}"));
    }

    /// A name for a value that is defined later.
    pub fn reserve(&mut self, ty: Ty) -> Value {
        self.next_name += 1;
        Value { ty, name: Name::Numbered(self.next_name) }
    }

    pub fn define(&mut self, ty: Ty, instruction: Arguments<'_>) -> Value {
        let value = self.reserve(ty);
        self.line(format_args!("  {} = {instruction}", value.bare()));
        value
    }

    pub fn label(&mut self) -> Label {
        self.next_name += 1;
        Label(self.next_name)
    }

    pub fn function_name(&mut self) -> String {
        self.next_name += 1;
        format!("@outlined{}", self.next_name)
    }

    pub fn start(&mut self, label: Label) {
        self.block = label;
        self.line(format_args!("b{}:", label.0));
    }

    pub fn jump(&mut self, to: Label) {
        self.effect(format_args!("br label {to}"));
    }

    pub fn branch(&mut self, condition: Value, then: Label, otherwise: Label) {
        self.effect(format_args!("br {condition}, label {then}, label {otherwise}"));
    }

    /// Each side comes with how often it is expected to be taken.
    pub fn weighted_branch(
        &mut self,
        condition: Value,
        [(then, a), (otherwise, b)]: [(Label, u32); 2],
    ) {
        let weights = format!("!{{!\"branch_weights\", i32 {a}, i32 {b}}}");
        self.effect(format_args!(
            "br {condition}, label {then}, label {otherwise}, !prof {weights}"
        ));
    }

    pub fn phi(&mut self, value: Value, [(a, from_a), (b, from_b)]: [(Value, Label); 2]) {
        let (name, ty, a, b) = (value.bare(), value.ty, a.bare(), b.bare());
        self.effect(format_args!("{name} = phi {ty} [{a}, {from_a}], [{b}, {from_b}]"));
    }

    /// Where the next line goes.
    pub fn position(&self) -> usize {
        self.text.len()
    }

    /// Writes at an earlier position: a loop's phis, once its body has given their operands.
    pub fn insert(&mut self, position: usize, write: impl FnOnce(&mut Self)) {
        let rest = self.text.split_off(position);
        write(self);
        self.text += &rest;
    }

    pub fn binary(&mut self, op: &str, a: Value, b: Value) -> Value {
        self.define(a.ty, format_args!("{op} {a}, {}", b.bare()))
    }

    pub fn with_constant(&mut self, op: &str, a: Value, bits: u64) -> Value {
        self.binary(op, a, a.ty.constant(bits))
    }

    /// `test` is such as `icmp slt`.
    pub fn compare(&mut self, test: &str, a: Value, b: Value) -> Value {
        self.define(Ty::BOOL.times(a.ty.lanes), format_args!("{test} {a}, {}", b.bare()))
    }

    pub fn select(&mut self, condition: Value, a: Value, b: Value) -> Value {
        self.define(a.ty, format_args!("select {condition}, {a}, {b}"))
    }

    pub fn cast(&mut self, op: &str, value: Value, to: Ty) -> Value {
        if value.ty == to { value } else { self.define(to, format_args!("{op} {value} to {to}")) }
    }

    pub fn bitcast(&mut self, value: Value, to: Ty) -> Value {
        self.cast("bitcast", value, to)
    }

    /// The address of an element, or with a vector of indices a vector of addresses.
    pub fn offset(&mut self, element: Element, base: Value, index: Value) -> Value {
        let ty = Ty::POINTER.times(index.ty.lanes);
        self.define(ty, format_args!("getelementptr {element}, {base}, {index}"))
    }

    pub fn load(&mut self, ty: Ty, address: Value) -> Value {
        self.define(ty, format_args!("load {ty}, {address}, align {}", ty.element_bits() / 8))
    }

    pub fn store(&mut self, value: Value, address: Value) {
        let alignment = value.ty.element_bits() / 8;
        self.effect(format_args!("store {value}, {address}, align {alignment}"));
    }

    pub fn store_as_written(&mut self, value: Value, address: Value) {
        let alignment = value.ty.element_bits() / 8;
        self.effect(format_args!("store volatile {value}, {address}, align {alignment}"));
    }

    /// Calls an intrinsic whose result has the first argument's type, and is overloaded on it.
    pub fn intrinsic(&mut self, name: &str, arguments: &[Value]) -> Value {
        let ty = arguments[0].ty;
        self.call(ty, &format!("{name}{}", ty.suffix()), arguments)
    }

    pub fn call(&mut self, ty: Ty, name: &str, arguments: &[Value]) -> Value {
        self.declare(ty, name, arguments);
        self.define(ty, format_args!("call {ty} @llvm.{name}({})", arguments.iter().format(", ")))
    }

    pub fn call_void(&mut self, name: &str, arguments: &[Value]) {
        self.declare("void", name, arguments);
        self.effect(format_args!("call void @llvm.{name}({})", arguments.iter().format(", ")));
    }

    fn declare(&mut self, result: impl Display, name: &str, arguments: &[Value]) {
        let types = arguments.iter().map(|argument| argument.ty).format(", ");
        self.declarations.insert(format!("declare {result} @llvm.{name}({types})\n"));
    }

    pub fn splat(&mut self, scalar: Value, lanes: u16) -> Value {
        let ty = scalar.ty.times(lanes);
        if scalar.ty == ty || matches!(scalar.name, Name::Constant(_)) {
            return Value { ty, ..scalar };
        }
        let first = self.insert_lane(ty.poison(), scalar, 0);
        let picks = Ty::I32.times(lanes);
        self.define(ty, format_args!("shufflevector {first}, {ty} poison, {picks} zeroinitializer"))
    }

    fn insert_lane(&mut self, vector: Value, scalar: Value, lane: u16) -> Value {
        self.define(vector.ty, format_args!("insertelement {vector}, {scalar}, i32 {lane}"))
    }

    /// Picks lanes from two values of one type, which may be scalars, as may the result.
    pub fn shuffle(&mut self, a: Value, b: Value, picks: &[u16]) -> Value {
        let source = |pick: u16| if pick < a.ty.lanes { a } else { b };
        match (a.ty.lanes, picks) {
            (1, _) => self.concat(&picks.iter().map(|&pick| source(pick)).collect_vec()),
            (lanes, &[pick]) => {
                let (from, lane) = (source(pick), pick % lanes);
                self.define(a.ty.times(1), format_args!("extractelement {from}, i32 {lane}"))
            }
            _ => {
                let lanes = picks.len() as u16;
                let picks = picks.iter().format(", i32 ");
                let instruction = format!("shufflevector {a}, {b}, <{lanes} x i32> <i32 {picks}>");
                self.define(a.ty.times(lanes), format_args!("{instruction}"))
            }
        }
    }

    /// Joins values of one type.
    pub fn concat(&mut self, parts: &[Value]) -> Value {
        let part = parts[0].ty;
        let whole = part.times(part.lanes * parts.len() as u16);
        match parts {
            &[only] => only,
            _ if part.lanes == 1 => (0..)
                .zip(parts)
                .fold(whole.poison(), |vector, (lane, &part)| self.insert_lane(vector, part, lane)),
            _ => {
                // Both operands of a shuffle have one type, so an odd part out is padded.
                let mut padded = parts.to_vec();
                padded.resize(parts.len().next_multiple_of(2), part.poison());
                let (low, high) = padded.split_at(padded.len() / 2);
                let (low, high) = (self.concat(low), self.concat(high));
                self.shuffle(low, high, &(0..whole.lanes).collect_vec())
            }
        }
    }
}
