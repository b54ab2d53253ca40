//! Builds kernels, and optimises them as it goes, because no back end runs a middle end.
//!
//! Equal instructions are merged, integers are folded with the help of their ranges, invariants
//! leave their loops, and `finish` removes what is dead. Scalars are splatted where they meet
//! vectors. A mistake in types is a bug in the caller, and panics.

mod arithmetic;
mod control;
mod finish;
mod inline;
mod lanes;
mod memory;
mod range;
mod tensor;
#[cfg(test)]
mod tests;

use rustc_hash::FxHashMap;

use self::range::Range;
use crate::{Binary, Block, Inst, Kernel, Reg, Scalar, Statement, Type};

/// A kernel under construction.
pub struct Builder {
    kernel: Kernel,
    definitions: Vec<Definition>,
    /// The blocks being written, outermost first.
    open: Vec<OpenBlock>,
    blocks_opened: u32,
    /// The latest register to hold each instruction. It may have gone out of scope.
    known: FxHashMap<(Type, Inst), Reg>,
    fast_functions: bool,
}

struct Definition {
    depth: usize,
    block: u32,
    /// `None` for what control flow defines.
    inst: Option<Inst>,
    range: Range,
}

struct OpenBlock {
    id: u32,
    kind: BlockKind,
    statements: Vec<Statement>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum BlockKind {
    /// Runs at least once whenever the block around it does.
    CertainLoop,
    Loop,
    Branch,
}

/// How far an instruction may move out from where it was asked for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Mobility {
    Free,
    /// It could trap, so it must run only if it would have anyway.
    Guarded,
    /// It depends on memory or on other threads, so it neither moves nor merges.
    Pinned,
}

impl Default for Builder {
    fn default() -> Self {
        Self::new(1)
    }
}

impl Builder {
    /// Starts a kernel whose groups have this many threads: one on a CPU.
    pub fn new(threads: u32) -> Self {
        Self {
            kernel: Kernel { threads, ..Kernel::default() },
            definitions: Vec::new(),
            open: vec![OpenBlock { id: 0, kind: BlockKind::CertainLoop, statements: Vec::new() }],
            blocks_opened: 1,
            known: FxHashMap::default(),
            fast_functions: false,
        }
    }

    /// Lets maths functions use `Unary::FastExp2` and its kin, which must be good to 2 ULP.
    pub fn use_fast_functions(&mut self) {
        self.fast_functions = true;
    }

    pub fn has_fast_functions(&self) -> bool {
        self.fast_functions
    }

    pub fn threads(&self) -> u32 {
        self.kernel.threads
    }

    pub fn type_of(&self, reg: Reg) -> Type {
        self.kernel.types[reg.0 as usize]
    }

    pub fn scalar_of(&self, reg: Reg) -> Scalar {
        self.type_of(reg).scalar
    }

    pub fn lanes_of(&self, reg: Reg) -> u16 {
        self.type_of(reg).lanes
    }

    /// The instruction that defines `reg`, unless a loop or a branch does.
    pub fn inst_of(&self, reg: Reg) -> Option<&Inst> {
        self.definition(reg).inst.as_ref()
    }

    /// Whether `reg` may be used here: false once the block that holds it has closed.
    pub fn is_visible(&self, reg: Reg) -> bool {
        let definition = self.definition(reg);
        self.open.get(definition.depth).is_some_and(|block| block.id == definition.block)
    }

    /// The bits in every lane of a constant.
    pub fn bits_of(&self, reg: Reg) -> Option<u64> {
        match self.inst_of(reg) {
            Some(&Inst::Constant(bits)) => Some(bits),
            _ => None,
        }
    }

    /// The value in every lane of a constant integer or `Bool`. A large `U64` wraps.
    pub fn constant_of(&self, reg: Reg) -> Option<i64> {
        self.integer_of(reg).map(|value| value as i64)
    }

    /// The value in every lane of a constant float.
    pub fn float_of(&self, reg: Reg) -> Option<f64> {
        let scalar = self.scalar_of(reg);
        self.bits_of(reg).filter(|_| scalar.is_float()).map(|bits| scalar.float_from_bits(bits))
    }

    /// A constant with the low bits of `bits` in every lane.
    pub fn constant(&mut self, ty: impl Into<Type>, bits: u64) -> Reg {
        let ty = ty.into();
        self.emit(ty, Inst::Constant(bits & ty.scalar.all_ones()))
    }

    /// A whole number, of any type. Integers wrap.
    pub fn int(&mut self, ty: impl Into<Type>, value: i64) -> Reg {
        let ty = ty.into();
        if ty.scalar.is_float() {
            self.float(ty, value as f64)
        } else {
            self.constant(ty, value as u64)
        }
    }

    pub fn float(&mut self, ty: impl Into<Type>, value: f64) -> Reg {
        let ty = ty.into();
        assert!(ty.scalar.is_float(), "a float constant of type {ty}");
        self.constant(ty, ty.scalar.float_to_bits(value))
    }

    pub fn bool(&mut self, value: bool) -> Reg {
        self.constant(Scalar::Bool, value.into())
    }

    pub fn zero(&mut self, ty: impl Into<Type>) -> Reg {
        self.constant(ty, 0)
    }

    /// A whole number with the type of `like`.
    pub fn int_like(&mut self, like: Reg, value: i64) -> Reg {
        self.int(self.type_of(like), value)
    }

    /// A float with the type of `like`.
    pub fn float_like(&mut self, like: Reg, value: f64) -> Reg {
        self.float(self.type_of(like), value)
    }

    /// Declares the next integer that a launch passes, and reads it.
    pub fn argument(&mut self, scalar: Scalar) -> Reg {
        self.kernel.arguments += 1;
        self.emit(scalar.into(), Inst::Argument(self.kernel.arguments - 1))
    }

    /// This group's number, in a launch of at most `groups`.
    pub fn group(&mut self, scalar: Scalar, groups: u64) -> Reg {
        self.position(scalar, Inst::Group, groups)
    }

    /// This thread's number in its group.
    pub fn thread(&mut self, scalar: Scalar) -> Reg {
        self.position(scalar, Inst::Thread, self.kernel.threads.into())
    }

    fn position(&mut self, scalar: Scalar, inst: Inst, count: u64) -> Reg {
        if count <= 1 {
            return self.zero(scalar);
        }
        let reg = self.emit(scalar.into(), inst);
        self.assume_range(reg, 0, i64::try_from(count - 1).unwrap_or(i64::MAX));
        reg
    }

    /// The value that thread `lane` (a `U32`) of this subgroup holds.
    pub fn subgroup_read(&mut self, value: Reg, lane: Reg) -> Reg {
        self.emit(self.type_of(value), Inst::SubgroupRead(value, lane))
    }

    /// Adds an instruction with no folding, in the outermost place that suits it.
    pub fn emit(&mut self, ty: Type, inst: Inst) -> Reg {
        let mobility = self.mobility(ty, &inst);
        let key = (ty, inst);
        if let Some(&reg) = self.known.get(&key).filter(|&&reg| self.is_visible(reg)) {
            return reg;
        }
        let inst = key.1.clone();
        let range = self.range_of_inst(ty, &inst);
        if let Some(value) = range.single().filter(|_| !matches!(inst, Inst::Constant(_))) {
            return self.constant(ty, value as u64);
        }
        let depth = self.placement(&inst, mobility);
        let reg = self.define(ty, depth, Some(inst.clone()), range);
        self.open[depth].statements.push(Statement::Let(reg, inst));
        if mobility != Mobility::Pinned {
            self.known.insert(key, reg);
        }
        reg
    }

    /// Adds a statement that defines no register to the innermost open block.
    pub fn push(&mut self, statement: Statement) {
        let depth = self.depth();
        self.open[depth].statements.push(statement);
    }

    fn mobility(&self, ty: Type, inst: &Inst) -> Mobility {
        match *inst {
            Inst::Load(access) if self.is_read_only(access.memory) => Mobility::Guarded,
            Inst::Load(_) | Inst::SubgroupRead(..) | Inst::SubgroupBallot(_) => Mobility::Pinned,
            Inst::Binary(Binary::Divide | Binary::Remainder, _, divisor)
                if !ty.scalar.is_float() && self.range(divisor).low <= 0 =>
            {
                Mobility::Guarded
            }
            _ => Mobility::Free,
        }
    }

    /// An instruction leaves every loop that it can, but leaves a branch only on its way out of a
    /// loop: a branch is usually there to skip work.
    fn placement(&self, inst: &Inst, mobility: Mobility) -> usize {
        let operands = inst.operands();
        let mut depth = 0;
        for &operand in &operands {
            assert!(self.is_visible(operand), "{inst:?} uses {operand:?} outside its block");
            depth = depth.max(self.definition(operand).depth);
        }
        match mobility {
            Mobility::Pinned => return self.depth(),
            Mobility::Free if operands.is_empty() => return 0,
            Mobility::Free => {}
            Mobility::Guarded => {
                let guard = self.open.iter().rposition(|it| it.kind != BlockKind::CertainLoop);
                depth = depth.max(guard.unwrap_or(0));
            }
        }
        let inside = self.open[depth + 1..].iter();
        depth + inside.take_while(|block| block.kind == BlockKind::Branch).count()
    }

    fn define(&mut self, ty: Type, depth: usize, inst: Option<Inst>, range: Range) -> Reg {
        self.kernel.types.push(ty);
        self.definitions.push(Definition { depth, block: self.open[depth].id, inst, range });
        Reg(self.definitions.len() as u32 - 1)
    }

    /// Defines a register that control flow gives its value, in the innermost open block.
    fn define_here(&mut self, ty: Type) -> Reg {
        self.define(ty, self.depth(), None, Range::of(ty.scalar))
    }

    fn definition(&self, reg: Reg) -> &Definition {
        &self.definitions[reg.0 as usize]
    }

    fn integer_of(&self, reg: Reg) -> Option<i128> {
        let scalar = self.scalar_of(reg);
        self.bits_of(reg).filter(|_| !scalar.is_float()).map(|bits| scalar.integer_from_bits(bits))
    }

    fn depth(&self) -> usize {
        self.open.len() - 1
    }

    fn open_block(&mut self, kind: BlockKind) {
        self.open.push(OpenBlock { id: self.blocks_opened, kind, statements: Vec::new() });
        self.blocks_opened += 1;
    }

    fn close_block(&mut self, yields: Vec<Reg>) -> Block {
        let block = self.open.pop().expect("a block is open");
        Block { statements: block.statements, yields }
    }
}
