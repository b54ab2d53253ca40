//! Loads and stores. WGSL gives an array one element type, and has nothing narrower than 32 bits,
//! so each memory is declared as units of one, two or four words, into which lanes are packed.

use std::fmt::Write;

use itertools::Itertools;
use millstream_kernel::{Access, Binary, Block, Inst, Kernel, Memory, Reg, Scalar, Statement};

use super::arithmetic::wrap;
use super::{Dialect, Printer, holder};

const WORD: usize = 4;
const WIDEST_UNIT: usize = 16;

/// The sizes in bytes of the accesses to one memory.
#[derive(Clone, Copy, Default)]
struct View {
    widest_load: Option<usize>,
    narrowest_store: Option<usize>,
    /// The op and the type of its atomics, which are then its only accesses.
    combined: Option<(Binary, Scalar)>,
}

impl View {
    /// A load may take part of a unit. A store may not: it would race with its neighbours.
    fn unit(self) -> usize {
        let combined = self.combined.map(|(_, scalar)| scalar.bytes());
        combined.or(self.narrowest_store).or(self.widest_load).unwrap_or(WORD).max(WORD)
    }

    /// Whether threads may share a word that they write.
    fn atomic(self) -> bool {
        self.narrowest_store.is_some_and(|bytes| bytes < WORD)
    }

    fn value_type(self) -> String {
        match self.unit() / WORD {
            1 => "u32".to_owned(),
            words => format!("vec{words}<u32>"),
        }
    }

    fn element_type(self) -> String {
        match self.combined {
            Some((_, scalar)) => format!("atomic<{}>", holder(scalar)),
            None if self.atomic() => "atomic<u32>".to_owned(),
            None => self.value_type(),
        }
    }

    /// Functions that read and write unit `i`. `locate` wraps a statement about an element.
    fn accessors(self, name: &str, locate: impl Fn(&dyn Fn(&str) -> String) -> String) -> String {
        let ty = self.value_type();
        let mut text = String::new();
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
            let body = locate(&|place| format!("{builtin}(&{place}, v);"));
            text += &format!("fn combine_{name}(i: u32, v: {}) {{ {body} }}\n", holder(scalar));
        }
        if self.widest_load.is_some() {
            let body = locate(&|place| match self.atomic() {
                true => format!("return atomicLoad(&{place});"),
                false => format!("return {place};"),
            });
            text += &format!("fn get_{name}(i: u32) -> {ty} {{ {body} }}\n");
        }
        if self.atomic() {
            let body = locate(&|place| format!("atomicAnd(&{place}, ~m); atomicOr(&{place}, v);"));
            text += &format!("fn set_{name}(i: u32, v: u32, m: u32) {{ {body} }}\n");
        } else if self.narrowest_store.is_some() {
            let body = locate(&|place| format!("{place} = v;"));
            text += &format!("fn set_{name}(i: u32, v: {ty}) {{ {body} }}\n");
        }
        text
    }
}

pub struct Views {
    buffers: Vec<View>,
    locals: Vec<View>,
}

impl Views {
    pub fn choose(kernel: &Kernel) -> Self {
        let mut views = Self {
            buffers: vec![View::default(); kernel.buffers.len()],
            locals: vec![View::default(); kernel.locals.len()],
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
                    let widest = &mut self.of_mut(access.memory).widest_load;
                    *widest = (*widest).max(Some(bytes(access, value)));
                }
                Statement::Store(access, value) => {
                    let narrowest = &mut self.of_mut(access.memory).narrowest_store;
                    *narrowest = Some(narrowest.unwrap_or(WIDEST_UNIT).min(bytes(access, value)));
                }
                Statement::Atomic(op, access, value) => {
                    self.of_mut(access.memory).combined =
                        Some((*op, kernel.types[value.0 as usize].scalar));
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

    fn of(&self, memory: Memory) -> View {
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
        self.buffers.iter().any(|view| view.widest_load.is_some() && view.narrowest_store.is_some())
    }

    /// Every buffer is `read_write`, since one allocation cannot be bound both ways at once.
    pub fn declarations(&self, kernel: &Kernel, pieces: &[u32], dialect: Dialect) -> String {
        let mut text = String::new();
        let mut binding = 0;
        for (position, (view, &pieces)) in self.buffers.iter().zip(pieces).enumerate() {
            let name = name(Memory::Buffer(position as u32));
            for piece in 0..pieces {
                binding += 1;
                let _ = writeln!(
                    text,
                    "@group(0) @binding({binding}) var<storage, read_write> {name}_{piece}: array<{}>;",
                    view.element_type()
                );
            }
            let units = dialect.piece_bytes / view.unit() as u64;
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

fn name(memory: Memory) -> String {
    match memory {
        Memory::Buffer(position) => format!("buffer{position}"),
        Memory::Local(position) => format!("local{position}"),
    }
}

/// How many lanes of `value` move together: all of them, or one at a time.
fn run_length(kernel: &Kernel, access: &Access, value: Reg) -> usize {
    let lanes = |reg: Reg| usize::from(kernel.types[reg.0 as usize].lanes);
    let together = lanes(access.index) == 1
        && access.mask.is_none_or(|mask| lanes(mask) == 1)
        && lanes(value).is_power_of_two();
    if together { lanes(value) } else { 1 }
}

impl Printer<'_> {
    /// The element at which the run that starts at `lane` begins.
    fn element(&mut self, access: &Access, lane: usize) -> String {
        let offset = if self.width(access.index) == 1 { lane } else { 0 };
        self.bind(&format!("u32({}) + {offset}u", self.lane(access.index, lane)))
    }

    pub(super) fn load(&mut self, access: &Access, result: Reg) -> Vec<String> {
        let (scalar, run) = (self.scalar(result), run_length(self.kernel, access, result));
        let mut lanes = Vec::new();
        for lane in (0..self.width(result)).step_by(run) {
            let element = self.element(access, lane);
            let Some(mask) = access.mask else {
                let words = self.read_words(access.memory, scalar, run, &element);
                lanes.extend(self.unpack(scalar, run, &words));
                continue;
            };
            let count = (run * scalar.bytes()).div_ceil(WORD);
            let variables = (0..count).map(|_| self.declare("var", "0u")).collect_vec();
            self.nested(&format!("if {}", self.lane(mask, lane)), |this| {
                let words = this.read_words(access.memory, scalar, run, &element);
                for (variable, word) in variables.iter().zip(words) {
                    this.line(&format!("{variable} = {word};"));
                }
            });
            lanes.extend(self.unpack(scalar, run, &variables));
        }
        lanes
    }

    /// Words whose low bytes are `run` elements from `element`.
    fn read_words(
        &mut self,
        memory: Memory,
        scalar: Scalar,
        run: usize,
        element: &str,
    ) -> Vec<String> {
        let (name, unit, size) = (name(memory), self.views.of(memory).unit(), scalar.bytes());
        let bytes = run * size;
        let first = format!("{element} / {}u", unit / size);
        if bytes >= unit {
            let mut words = Vec::new();
            for step in 0..bytes / unit {
                let value = self.bind(&format!("get_{name}({first} + {step}u)"));
                match unit {
                    WORD => words.push(value),
                    _ => words.extend((0..unit / WORD).map(|word| format!("{value}[{word}]"))),
                }
            }
            return words;
        }
        let value = self.bind(&format!("get_{name}({first})"));
        let byte = self.bind(&format!("{element} % {}u * {size}u", unit / size));
        let word = |step| match unit {
            WORD => value.clone(),
            _ => format!("{value}[{byte} / 4u + {step}u]"),
        };
        if bytes < WORD {
            vec![format!("({} >> ({byte} % 4u * 8u))", word(0))]
        } else {
            (0..bytes / WORD).map(word).collect()
        }
    }

    pub(super) fn store(&mut self, access: &Access, value: Reg) {
        let (scalar, run) = (self.scalar(value), run_length(self.kernel, access, value));
        for (position, lanes) in self.all(value).chunks(run).enumerate() {
            let element = self.element(access, position * run);
            let write = |this: &mut Self| this.write_run(access.memory, scalar, lanes, &element);
            match access.mask {
                Some(mask) => {
                    self.nested(&format!("if {}", self.lane(mask, position * run)), write)
                }
                None => write(self),
            }
        }
    }

    pub(super) fn atomic(&mut self, access: &Access, value: Reg) {
        let element = self.element(access, 0);
        let call = format!("combine_{}({element}, {});", name(access.memory), self.lane(value, 0));
        match access.mask {
            Some(mask) => self.line(&format!("if {} {{ {call} }}", self.lane(mask, 0))),
            None => self.line(&call),
        }
    }

    fn write_run(&mut self, memory: Memory, scalar: Scalar, lanes: &[String], element: &str) {
        let (name, view, size) = (name(memory), self.views.of(memory), scalar.bytes());
        let words = self.pack(scalar, lanes);
        let first = format!("{element} / {}u", view.unit() / size);
        let bytes = lanes.len() * size;
        if bytes < WORD {
            let shift = self.bind(&format!("{element} % {}u * {}u", WORD / size, 8 * size));
            let (word, ones) = (&words[0], (1u32 << (8 * bytes)) - 1);
            return self
                .line(&format!("set_{name}({first}, {word} << {shift}, {ones}u << {shift});"));
        }
        let (ty, mask) = (view.value_type(), if view.atomic() { ", 0xffffffffu" } else { "" });
        for (step, unit) in words.chunks(view.unit() / WORD).enumerate() {
            self.line(&format!("set_{name}({first} + {step}u, {ty}({}){mask});", unit.join(", ")));
        }
    }

    /// The words that hold `lanes` as memory does. Bytes left over in the last one are zero.
    pub(super) fn pack(&mut self, scalar: Scalar, lanes: &[String]) -> Vec<String> {
        let bits = scalar.bits() as usize;
        match bits {
            64 => {
                let halves = |lane| {
                    let bits = self.bind(&format!("bitcast<u64>({lane})"));
                    [format!("u32({bits})"), format!("u32({bits} >> 32u)")]
                };
                lanes.iter().flat_map(halves).collect()
            }
            32 => lanes.iter().map(|lane| format!("bitcast<u32>({lane})")).collect(),
            _ => {
                let ones = (1u32 << bits) - 1;
                let field = |(at, lane): (usize, &String)| {
                    format!("((u32({lane}) & {ones}u) << {}u)", at * bits)
                };
                let word =
                    |lanes: &[String]| self.bind(&lanes.iter().enumerate().map(field).join(" | "));
                lanes.chunks(32 / bits).map(word).collect()
            }
        }
    }

    /// The first `count` lanes that `words` hold.
    pub(super) fn unpack(&mut self, scalar: Scalar, count: usize, words: &[String]) -> Vec<String> {
        let (ty, bits) = (holder(scalar), scalar.bits() as usize);
        let lane = |lane: usize| {
            let (word, shift) = (lane * bits / 32, lane * bits % 32);
            let low = &words[word];
            self.bind(&match scalar {
                _ if bits == 64 => {
                    format!("bitcast<{ty}>(u64({low}) | (u64({}) << 32u))", words[word + 1])
                }
                Scalar::F16 | Scalar::Bf16 => format!("({low} >> {shift}u) & 0xffffu"),
                _ if bits == 32 => format!("bitcast<{ty}>({low})"),
                _ => wrap(scalar, &format!("{ty}({low} >> {shift}u)")),
            })
        };
        (0..count).map(lane).collect()
    }
}
