//! Declares a kernel's memories. WGSL gives an array one element type, and has nothing narrower
//! than 32 bits everywhere, so each is an array of units of one, two or four words.

use std::fmt::Write;

use itertools::Itertools;
use millstream_kernel::tensor::{MatrixOp, TensorOp};
use millstream_kernel::{Access, Binary, Block, Inst, Kernel, Memory, Reg, Scalar, Statement};

use super::{Dialect, holder};

pub const WORD: usize = 4;
const WIDEST_UNIT: usize = 16;

/// The sizes in bytes of the accesses to one memory.
#[derive(Clone, Copy, Default)]
pub struct View {
    widest: usize,
    is_loaded: bool,
    narrowest_store: Option<usize>,
    /// Whether a word of a unit can be stored alone. WGSL may write the others back, which would
    /// race with their own writers. SPIR-V does not.
    stores_parts: bool,
    /// The op and the type of its atomics.
    combined: Option<(Binary, Scalar)>,
    /// Cooperative matrices must be loaded from floats.
    holds_matrices: bool,
}

impl View {
    pub fn unit(self) -> usize {
        match (self.combined, self.narrowest_store) {
            (Some((_, scalar)), _) => scalar.bytes(),
            (_, Some(bytes)) if bytes < WORD || !self.stores_parts => bytes.max(WORD),
            _ => self.widest.max(WORD),
        }
    }

    /// Whether threads may share a word that they write.
    fn is_atomic(self) -> bool {
        self.combined.is_some() || self.narrowest_store.is_some_and(|bytes| bytes < WORD)
    }

    fn vector_of(self, scalar: &str) -> String {
        match self.unit() / WORD {
            1 => scalar.to_owned(),
            words => format!("vec{words}<{scalar}>"),
        }
    }

    pub fn value_type(self) -> String {
        self.vector_of("u32")
    }

    fn element_type(self) -> String {
        match self.combined {
            Some((_, scalar)) => format!("atomic<{}>", holder(scalar)),
            None if self.is_atomic() => "atomic<u32>".to_owned(),
            None if self.holds_matrices => self.vector_of("f32"),
            None => self.value_type(),
        }
    }

    /// Functions that read and write a unit, a word or some bits. `locate` wraps a statement about
    /// the unit `i`.
    fn accessors(self, name: &str, locate: impl Fn(&dyn Fn(&str) -> String) -> String) -> String {
        let (ty, words) = (self.value_type(), self.unit() / WORD);
        let mut text = String::new();
        let mut define = |head: String, statement: &dyn Fn(&str) -> String| {
            let unit =
                if head.contains("(w:") { format!("let i = w / {words}u; ") } else { "".into() };
            let _ = writeln!(text, "fn {head} {{ {unit}{} }}", locate(statement));
        };
        let part = if words > 1 { format!("[w % {words}u]") } else { String::new() };
        let cast = |to: &str, value: &str| match self.holds_matrices {
            true => format!("bitcast<{to}>({value})"),
            false => value.to_owned(),
        };
        if let Some((op, scalar)) = self.combined {
            let builtin = match op {
                Binary::Add => "atomicAdd",
                Binary::Maximum => "atomicMax",
                Binary::Minimum => "atomicMin",
                Binary::And => "atomicAnd",
                Binary::Or => "atomicOr",
                Binary::Xor => "atomicXor",
                other => unreachable!("there is no atomic {other}"),
            };
            let head = format!("combine_{name}(i: u32, v: {})", holder(scalar));
            define(head, &|at| format!("{builtin}(&{at}, v);"));
        }
        if self.is_loaded {
            define(format!("get_word_{name}(w: u32) -> u32"), &|at| match self.is_atomic() {
                true => format!("return atomicLoad(&{at});"),
                false => format!("return {};", cast("u32", &format!("{at}{part}"))),
            });
        }
        if self.is_loaded && words > 1 {
            define(format!("get_{name}(i: u32) -> {ty}"), &|at| {
                format!("return {};", cast(&ty, at))
            });
        }
        if self.narrowest_store.is_some_and(|bytes| words == 1 || bytes < self.unit()) {
            define(format!("set_word_{name}(w: u32, v: u32)"), &|at| match self.is_atomic() {
                true => format!("atomicStore(&{at}, v);"),
                false => format!("{at}{part} = {};", cast("f32", "v")),
            });
        }
        if self.narrowest_store.is_some() && words > 1 {
            let value = cast(&self.element_type(), "v");
            define(format!("set_{name}(i: u32, v: {ty})"), &|at| format!("{at} = {value};"));
        }
        if self.is_atomic() && self.combined.is_none() {
            let head = format!("set_bits_{name}(w: u32, v: u32, ones: u32)");
            define(head, &|at| format!("atomicAnd(&{at}, ~ones); atomicOr(&{at}, v);"));
        }
        text
    }
}

pub struct Views {
    dialect: Dialect,
    buffers: Vec<View>,
    locals: Vec<View>,
}

impl Views {
    pub fn choose(kernel: &Kernel, dialect: Dialect) -> Self {
        let unused = View { stores_parts: dialect.spirv.is_some(), ..View::default() };
        let mut views = Self {
            dialect,
            buffers: vec![unused; kernel.buffers.len()],
            locals: vec![unused; kernel.locals.len()],
        };
        views.observe(kernel, &kernel.body);
        views
    }

    fn observe(&mut self, kernel: &Kernel, block: &Block) {
        let bytes = |access: &Access, value: &Reg| {
            let scalar = kernel.types[value.0 as usize].scalar;
            (run_length(kernel, access, *value) * scalar.bytes()).min(WIDEST_UNIT)
        };
        for statement in &block.statements {
            match statement {
                Statement::Let(value, Inst::Load(access)) => {
                    let view = self.of_mut(access.memory);
                    (view.widest, view.is_loaded) = (view.widest.max(bytes(access, value)), true);
                }
                Statement::Store(access, value) => {
                    let (view, bytes) = (self.of_mut(access.memory), bytes(access, value));
                    view.widest = view.widest.max(bytes);
                    view.narrowest_store = Some(view.narrowest_store.unwrap_or(bytes).min(bytes));
                }
                Statement::Atomic(op, access, value) => {
                    self.of_mut(access.memory).combined =
                        Some((*op, kernel.types[value.0 as usize].scalar));
                }
                Statement::Tensor(TensorOp::Matrix { op: MatrixOp::Load { from, .. }, .. }) => {
                    let view = self.of_mut(Memory::Local(from.local));
                    (view.widest, view.holds_matrices) = (WIDEST_UNIT, true);
                }
                Statement::For { body, .. } => self.observe(kernel, body),
                Statement::While { condition: first, body: second, .. }
                | Statement::If { then: first, otherwise: second, .. } => {
                    self.observe(kernel, first);
                    self.observe(kernel, second);
                }
                _ => {}
            }
        }
    }

    pub fn of(&self, memory: Memory) -> View {
        match memory {
            Memory::Buffer(position) => self.buffers[position as usize],
            Memory::Local(position) => self.locals[position as usize],
        }
    }

    fn of_mut(&mut self, memory: Memory) -> &mut View {
        match memory {
            Memory::Buffer(position) => &mut self.buffers[position as usize],
            Memory::Local(position) => &mut self.locals[position as usize],
        }
    }

    pub fn rereads_a_buffer(&self) -> bool {
        self.buffers.iter().any(|view| view.is_loaded && view.narrowest_store.is_some())
    }

    pub fn declarations(&self, kernel: &Kernel, pieces: &[u32]) -> String {
        let mut text = String::new();
        let mut binding = 0;
        for (position, (view, &pieces)) in self.buffers.iter().zip(pieces).enumerate() {
            let name = name(Memory::Buffer(position as u32));
            // One allocation cannot be bound both ways at once, so all are bound as writable, and
            // wgpu wants its own translations to say the same.
            let is_constant = self.dialect.spirv.is_some() && !kernel.buffers[position].written;
            let access = if is_constant { "read" } else { "read_write" };
            for piece in 0..pieces {
                binding += 1;
                let _ = writeln!(
                    text,
                    "@group(0) @binding({binding}) var<storage, {access}> {name}_{piece}: array<{}>;",
                    view.element_type()
                );
            }
            let units = self.dialect.piece_bytes / view.unit() as u64;
            text += &view.accessors(&name, |statement| {
                if pieces == 1 {
                    return statement(&format!("{name}_0[i]"));
                }
                let cases = (0..pieces).map(|piece| {
                    let label =
                        if piece == 0 { "default".into() } else { format!("case {piece}u") };
                    format!("{label} {{ {} }}", statement(&format!("{name}_{piece}[i % {units}u]")))
                });
                format!("switch i / {units}u {{ {} }}", cases.format(" "))
            });
        }
        for (position, (view, local)) in self.locals.iter().zip(&kernel.locals).enumerate() {
            let name = name(Memory::Local(position as u32));
            let units = (local.elements * local.scalar.bytes()).div_ceil(view.unit()).max(1);
            let _ =
                writeln!(text, "var<workgroup> {name}: array<{}, {units}>;", view.element_type());
            text += &view.accessors(&name, |statement| statement(&format!("{name}[i]")));
        }
        text
    }
}

pub fn name(memory: Memory) -> String {
    match memory {
        Memory::Buffer(position) => format!("buffer{position}"),
        Memory::Local(position) => format!("local{position}"),
    }
}

/// How many lanes of `value` move together: all of them, or one at a time.
pub fn run_length(kernel: &Kernel, access: &Access, value: Reg) -> usize {
    let lanes = |reg: Reg| usize::from(kernel.types[reg.0 as usize].lanes);
    let together = lanes(access.index) == 1
        && access.mask.is_none_or(|mask| lanes(mask) == 1)
        && lanes(value).is_power_of_two();
    if together { lanes(value) } else { 1 }
}
