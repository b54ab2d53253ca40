//! Prints kernels as LLVM IR that goes straight to the code generator.
//!
//! Values are SSA registers and phis, floats carry no fast-math flags, and nothing is printed that
//! would become a call to a library.

mod access;
mod arithmetic;
mod control;
mod integer_products;
mod outlining;
mod value;
mod writer;

use millstream_kernel::{Block, Direction, Inst, Kernel, Memory, Reg, Statement};
use millstream_runtime::{Error, Result};

use self::outlining::Branches;
use self::value::{Element, Name, Ty, Value};
use self::writer::Writer;
use crate::{Isa, link};

/// The size of each of the two areas that accesses are sent to when their mask is off.
const DUMMY_BYTES: usize = 1024;

/// A thread's scratch area holds zeros that are never written, a sink that is never read, and then
/// the kernel's locals.
pub(crate) struct ScratchLayout {
    locals: Vec<usize>,
    pub bytes: usize,
}

impl ScratchLayout {
    pub fn of(kernel: &Kernel) -> Self {
        let mut layout = Self { locals: Vec::new(), bytes: 2 * DUMMY_BYTES };
        for local in &kernel.locals {
            layout.locals.push(layout.bytes);
            layout.bytes += (local.elements * local.scalar.bytes()).next_multiple_of(64);
        }
        layout
    }
}

/// The stack is probed and has no red zone, as Windows requires.
const ATTRIBUTES: &str = r#"nounwind noredzone "probe-stack"="inline-asm" "no-jump-tables"="true""#;

const TABLE: Value = Value { ty: Ty::POINTER, name: Name::Parameter("table") };
const SCRATCH: Value = Value { ty: Ty::POINTER, name: Name::Parameter("scratch") };
const GROUP: Value = Value { ty: Ty::I64, name: Name::Parameter("group") };

/// A module with a function for each kernel, whose signature is `code::Entry`.
pub(crate) fn module<'a>(
    isa: Isa,
    kernels: impl IntoIterator<Item = &'a Kernel>,
) -> Result<String> {
    let mut out = Writer::new();
    out.line(format_args!("target triple = \"{}\"", isa.triple()));
    for (index, kernel) in kernels.into_iter().enumerate() {
        let (section, start) = (link::section_name(index), out.position());
        let mut function = Function::new(isa, kernel, &mut out);
        function.block(&kernel.body)?;
        let features = match function.needs_byte_products {
            true => format!(" \"target-features\"=\"{}\"", isa.features_with_byte_products()),
            false => String::new(),
        };
        let name = format!("@kernel{index}({TABLE}, {SCRATCH}, {GROUP})");
        let attributes = format!("#0{features} section \"{section}\"");
        function
            .out
            .insert(start, |out| out.line(format_args!("\ndefine void {name} {attributes} {{")));
        function.out.line(format_args!("  ret void\n}}"));
        function.define_outlined(&attributes)?;
    }
    out.line(format_args!("\nattributes #0 = {{ {ATTRIBUTES} }}"));
    Ok(out.finish())
}

/// What a load or a store needs to know about how a value was made.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Form {
    /// A mask of so many lanes from the first, and not of all.
    FirstLanes(u16),
    Selected,
    Other,
}

struct Function<'a> {
    isa: Isa,
    kernel: &'a Kernel,
    out: &'a mut Writer,
    /// What each `Reg` became.
    values: Vec<Value>,
    forms: Vec<Form>,
    buffers: Vec<Value>,
    locals: Vec<Value>,
    branches: Branches<'a>,
    needs_byte_products: bool,
}

impl<'a> Function<'a> {
    /// Starts the body by finding the kernel's memory.
    fn new(isa: Isa, kernel: &'a Kernel, out: &'a mut Writer) -> Self {
        let entry = out.label();
        out.start(entry);
        let buffers = (0..kernel.buffers.len()).map(|slot| read_table(out, Ty::POINTER, slot));
        let buffers = buffers.collect();
        let offsets = ScratchLayout::of(kernel).locals;
        let locals = offsets.into_iter().map(|offset| in_scratch(out, offset)).collect();
        let values = kernel.types.iter().map(|&ty| Ty::from(ty).poison()).collect();
        let forms = vec![Form::Other; kernel.types.len()];
        let (branches, needs_byte_products) = Default::default();
        Self { isa, kernel, out, values, forms, buffers, locals, branches, needs_byte_products }
    }

    fn get(&self, reg: Reg) -> Value {
        self.values[reg.0 as usize]
    }

    fn set(&mut self, reg: Reg, value: Value) {
        self.values[reg.0 as usize] = value;
    }

    fn type_of(&self, reg: Reg) -> millstream_kernel::Type {
        self.kernel.types[reg.0 as usize]
    }

    /// The start of an array, and the type of its elements.
    fn array(&self, memory: Memory) -> (Value, Element) {
        let (start, scalar) = match memory {
            Memory::Buffer(i) => (self.buffers[i as usize], self.kernel.buffers[i as usize].scalar),
            Memory::Local(i) => (self.locals[i as usize], self.kernel.locals[i as usize].scalar),
        };
        (start, Ty::from(scalar.lanes(1)).element)
    }

    /// Returns what the block yields.
    fn block(&mut self, block: &'a Block) -> Result<Vec<Value>> {
        let is_outer = control::holds_loop(block);
        for statement in &block.statements {
            self.statement(statement)?;
            if let (true, &Statement::Let(sum, Inst::Binary(op, a, b))) = (is_outer, statement) {
                self.hide_sum(sum, op, [a, b]);
            }
        }
        Ok(block.yields.iter().map(|&reg| self.get(reg)).collect())
    }

    fn statement(&mut self, statement: &'a Statement) -> Result<()> {
        match statement {
            Statement::Let(reg, inst) => {
                let value = self.inst(*reg, inst)?;
                self.set(*reg, value);
                self.forms[reg.0 as usize] = self.form_of(inst);
            }
            Statement::Store(access, value) => self.store(access, *value),
            Statement::For { counter, start, end, step, carried, body } => {
                self.for_loop(*counter, [*start, *end, *step], carried, body)?;
            }
            Statement::While { carried, condition, body } => {
                self.while_loop(carried, condition, body)?;
            }
            Statement::If { condition, then, otherwise, results } => {
                self.if_else(*condition, [then, otherwise], results)?;
            }
            Statement::Barrier => {}
            Statement::Prefetch(memory, index) => self.prefetch(*memory, *index),
            Statement::Atomic(..) => return Err(only_on_gpus(statement)),
            Statement::Tensor(op) => return Err(only_on_gpus(op)),
        }
        Ok(())
    }

    fn form_of(&self, inst: &Inst) -> Form {
        match *inst {
            Inst::Select(..) => Form::Selected,
            Inst::Compare(Direction::Lt, a, b) => match (self.get(a), self.get(b).name) {
                (Value { ty, name: Name::LaneIndex }, Name::Constant(count))
                    if (1..ty.lanes.into()).contains(&count) =>
                {
                    Form::FirstLanes(count as u16)
                }
                _ => Form::Other,
            },
            _ => Form::Other,
        }
    }

    fn inst(&mut self, result: Reg, inst: &Inst) -> Result<Value> {
        let ty = Ty::from(self.type_of(result));
        Ok(match *inst {
            Inst::Constant(bits) => ty.constant(bits),
            Inst::LaneIndex if ty.lanes > 1 => Value { ty, name: Name::LaneIndex },
            Inst::LaneIndex | Inst::Thread => ty.constant(0),
            Inst::Argument(index) => {
                let argument = read_table(self.out, Ty::I64, self.buffers.len() + index as usize);
                self.out.cast("trunc", argument, ty)
            }
            Inst::Group => self.out.cast("trunc", GROUP, ty),
            Inst::Load(ref access) => self.load(access, ty),
            Inst::Unary(op, operand) => self.unary(op, operand)?,
            Inst::Binary(op, a, b) => self.binary(op, a, b),
            Inst::Fma(a, b, c) if ty.element == Element::Int(32) => self.integer_products(a, b, c),
            Inst::Fma(a, b, c) | Inst::LooseFma(a, b, c) => {
                self.out.intrinsic("fma", &[a, b, c].map(|reg| self.get(reg)))
            }
            Inst::Compare(direction, a, b) => self.compare(direction, a, b),
            Inst::Select(condition, a, b) => {
                self.out.select(self.get(condition), self.get(a), self.get(b))
            }
            Inst::Convert(operand) => self.convert(operand, self.type_of(result)),
            Inst::Bitcast(operand) => self.out.bitcast(self.get(operand), ty),
            Inst::Splat(operand) => self.out.splat(self.get(operand), ty.lanes),
            Inst::Concat(ref parts) => {
                self.out.concat(&parts.iter().map(|&part| self.get(part)).collect::<Vec<_>>())
            }
            Inst::Shuffle(a, b, ref picks) => self.shuffle(a, b, picks),
            _ => return Err(only_on_gpus(inst)),
        })
    }

    fn shuffle(&mut self, a: Reg, b: Reg, picks: &[u16]) -> Value {
        let shuffled = self.out.shuffle(self.get(a), self.get(b), picks);
        let is_float = matches!(shuffled.ty.element, Element::Float | Element::Double);
        let sources = self.get(a).ty.lanes;
        if is_float && shuffled.ty.lanes == sources && picks.iter().any(|&pick| pick >= sources) {
            // Without a fence, LLVM searches a transposition for shuffles to merge, and finds none.
            return self.out.intrinsic("arithmetic.fence", &[shuffled]);
        }
        shuffled
    }
}

fn read_table(out: &mut Writer, ty: Ty, slot: usize) -> Value {
    let address = out.offset(Element::Int(64), TABLE, Ty::I64.constant(slot as u64));
    out.load(ty, address)
}

fn in_scratch(out: &mut Writer, offset: usize) -> Value {
    out.offset(Element::Int(8), SCRATCH, Ty::I64.constant(offset as u64))
}

fn only_on_gpus(what: impl std::fmt::Debug) -> Error {
    Error::Internal(format!("a kernel for a CPU uses {what:?}"))
}
