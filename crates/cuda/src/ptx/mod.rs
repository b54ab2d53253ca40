//! Prints kernels as PTX.
//!
//! A vector becomes one variable for each lane, so picking and joining lanes prints nothing.
//! Every float instruction names its rounding, which forbids the assembler to contract it.

mod arithmetic;
mod control;
mod convert;
mod memory;
mod pairs;
mod tensor;
mod variables;

use std::fmt::{self, Write};

use itertools::Itertools;
use millstream_kernel::{Binary, Inst, Kernel, Local, Reg, Scalar, Statement};
use rustc_hash::FxHashMap;

use pairs::Derivation;
use variables::{Class, Lanes, Var};

/// A GPU's generation, such as 90 for compute capability 9.0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Architecture(pub u32);

impl Architecture {
    pub const TURING: Self = Self(75);
    pub const AMPERE: Self = Self(80);
    pub const HOPPER: Self = Self(90);

    /// Later generations compile an earlier one's PTX, unless it uses the extras marked `a`.
    fn target(self) -> &'static str {
        match self.0 {
            ..80 => "sm_75",
            80..90 => "sm_80",
            90 => "sm_90a",
            _ => "sm_90",
        }
    }

    /// Whether a kernel may start while the one before it runs, and wait for it from the inside.
    pub fn starts_early(self) -> bool {
        self >= Self::HOPPER
    }
}

/// A module with one entry for each named kernel. An entry takes the addresses of its buffers and
/// then its arguments, 8 bytes each, and [`shared_bytes`] of dynamic shared memory.
pub fn module<'a>(
    architecture: Architecture,
    kernels: impl IntoIterator<Item = (&'a str, &'a Kernel)>,
) -> String {
    let mut text = format!(".version 8.0\n.target {}\n.address_size 64\n", architecture.target());
    text.push_str(".extern .shared .align 1024 .b8 locals[];\n");
    for (name, kernel) in kernels {
        text.push_str(&Emitter::new(architecture, kernel).entry(name));
    }
    text
}

pub fn shared_bytes(kernel: &Kernel) -> usize {
    kernel.locals.iter().map(local_bytes).sum()
}

fn local_bytes(local: &Local) -> usize {
    (local.elements * local.scalar.bytes()).next_multiple_of(64)
}

/// Whether a statement can run while an earlier kernel is still at work.
fn is_private(statement: &Statement) -> bool {
    matches!(statement, Statement::Let(_, inst) if !matches!(inst, Inst::Load(_)))
}

/// Appends an instruction.
macro_rules! emit {
    ($emitter:expr, $($format:tt)*) => { $emitter.line(format_args!($($format)*)) };
}

/// Appends an instruction whose first operand is a new variable of some class, and returns that.
macro_rules! define {
    ($emitter:expr, $class:expr, $opcode:literal, $operands:literal) => {{
        let result = $emitter.variable($class);
        $emitter.line(format_args!(
            "{} {result}, {}",
            format_args!($opcode),
            format_args!($operands)
        ));
        result
    }};
}

use {define, emit};

struct Emitter<'a> {
    architecture: Architecture,
    kernel: &'a Kernel,
    text: String,
    /// How many variables each class has.
    counts: [u32; Class::ALL.len()],
    labels: u32,
    values: Vec<Lanes>,
    buffers: Vec<Var>,
    locals: Vec<Var>,
    constants: FxHashMap<Var, u64>,
    /// Integers that are another plus a constant, which an address can hold as its displacement.
    sums: FxHashMap<Var, (Var, i64)>,
    /// 16-bit floats that are the low (0) or high (1) half of a word.
    halves: FxHashMap<Var, (Var, u8)>,
    /// Floats that were widened from 16 bits, which rounding would only give back.
    widened: FxHashMap<Var, (Scalar, Var)>,
    derivations: FxHashMap<Var, Derivation>,
    /// Signed maxima and minima with a constant, which are not hidden until another takes them.
    clamped: FxHashMap<Var, Binary>,
}

impl<'a> Emitter<'a> {
    fn new(architecture: Architecture, kernel: &'a Kernel) -> Self {
        Self {
            architecture,
            kernel,
            text: String::new(),
            counts: Default::default(),
            labels: 0,
            values: vec![Lanes::new(); kernel.types.len()],
            buffers: Vec::new(),
            locals: Vec::new(),
            constants: FxHashMap::default(),
            sums: FxHashMap::default(),
            halves: FxHashMap::default(),
            widened: FxHashMap::default(),
            derivations: FxHashMap::default(),
            clamped: FxHashMap::default(),
        }
    }

    fn entry(mut self, name: &str) -> String {
        let kernel = self.kernel;
        self.locate_memory();
        let statements = &kernel.body.statements;
        let (early, rest) =
            statements.split_at(statements.iter().take_while(|it| is_private(it)).count());
        early.iter().for_each(|statement| self.statement(statement));
        if self.architecture.starts_early() {
            self.wait_for_earlier_kernels();
        }
        rest.iter().for_each(|statement| self.statement(statement));

        let buffers = (0..kernel.buffers.len()).map(|i| format!(".param .u64 buffer{i}"));
        let arguments = (0..kernel.arguments).map(|i| format!(".param .s64 argument{i}"));
        let parameters = buffers.chain(arguments).join(", ");
        let declarations = Class::ALL.iter().zip(self.counts).format_with("", |(class, n), put| {
            put(&format_args!("  .reg .{class} %{}<{}>;\n", class.prefix(), n + 1))
        });
        let occupancy = match kernel.resident_groups {
            0 => String::new(),
            groups => format!(".minnctapersm {groups}\n"),
        };
        format!(
            "\n.visible .entry {name}({parameters})\n.maxntid {}\n{occupancy}{{\n{declarations}{}  ret;\n}}\n",
            kernel.threads, self.text
        )
    }

    fn locate_memory(&mut self) {
        for i in 0..self.kernel.buffers.len() {
            let generic = define!(self, Class::Long, "ld.param.u64", "[buffer{i}]");
            let global = define!(self, Class::Long, "cvta.to.global.u64", "{generic}");
            self.buffers.push(global);
        }
        // Tiles for the tensor cores come first, which keeps them aligned to 1024 bytes.
        let sizes = self.kernel.locals.iter().map(local_bytes).collect_vec();
        let start = define!(self, Class::Word, "mov.u32", "locals");
        self.locals = vec![start; sizes.len()];
        let mut offset = 0;
        for i in (0..sizes.len()).sorted_by_key(|&i| !sizes[i].is_multiple_of(1024)) {
            self.locals[i] = define!(self, Class::Word, "add.u32", "{start}, {offset}");
            offset += sizes[i];
        }
    }

    fn wait_for_earlier_kernels(&mut self) {
        emit!(self, "griddepcontrol.wait");
        emit!(self, "griddepcontrol.launch_dependents");
        // Read-only loads are not ordered with the wait, but cannot move above a possible exit.
        // Grids have one dimension, so it is never taken.
        let layer = define!(self, Class::Word, "mov.u32", "%nctaid.z");
        let never = define!(self, Class::Predicate, "setp.ne.u32", "{layer}, 1");
        emit!(self, "@{never} ret");
    }

    fn line(&mut self, instruction: fmt::Arguments<'_>) {
        writeln!(self.text, "  {instruction};").expect("a string takes any text");
    }

    fn lanes(&self, reg: Reg) -> Lanes {
        self.values[reg.0 as usize].clone()
    }

    /// A lane of a vector, or a scalar that stands for all lanes.
    fn lane(&self, reg: Reg, lane: usize) -> Var {
        let lanes = &self.values[reg.0 as usize];
        lanes[lane.min(lanes.len() - 1)]
    }

    fn ty(&self, reg: Reg) -> millstream_kernel::Type {
        self.kernel.types[reg.0 as usize]
    }

    fn bind(&mut self, reg: Reg, lanes: Lanes) {
        self.values[reg.0 as usize] = lanes;
    }
}
