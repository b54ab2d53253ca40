//! The kernel IR: structured SSA over scalars and vectors, already tiled, vectorised and unrolled.
//!
//! Each instruction is something that every target has an instruction or a builtin for, so an
//! emitter only prints. Floats follow IEEE 754: an emitter never contracts or reorders them.

use smallvec::SmallVec;

pub use millstream_graph::Direction;

use crate::tensor::TensorOp;

/// A lane's type. `F16` and `Bf16` are only loaded, stored, moved, bitcast, converted to and from
/// `F32`, and given to matrix instructions. `Bool` is never in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Scalar {
    Bool,
    I8,
    I16,
    I32,
    I64,
    U8,
    U16,
    U32,
    U64,
    F16,
    Bf16,
    F32,
    F64,
}

/// One lane is a plain scalar. On a CPU a vector is a SIMD register, or several; on a GPU it is a
/// few registers of one thread, which load and store together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Type {
    pub scalar: Scalar,
    pub lanes: u16,
}

/// An SSA value. It is visible after its definition, in its block and the blocks inside that.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Reg(pub u32);

/// An array that loads and stores address by element.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Memory {
    /// One of the kernel's `buffers`.
    Buffer(u32),
    /// One of the kernel's `locals`.
    Local(u32),
}

/// A buffer argument. Its address is a multiple of 16 bytes. Two arguments never overlap, unless
/// both are only read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Buffer {
    pub scalar: Scalar,
    pub written: bool,
}

/// Uninitialised memory that belongs to one group: shared memory on a GPU, and a piece of the
/// worker's scratch area on a CPU. It is aligned to 64 bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Local {
    pub scalar: Scalar,
    pub elements: usize,
}

/// A function that a launch runs once for each thread of each group, with groups in any order.
/// On a CPU a group is a task, and has one thread. Equal kernels share their machine code.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Kernel {
    pub buffers: Vec<Buffer>,
    pub locals: Vec<Local>,
    /// How many integers a launch passes, for `Inst::Argument`.
    pub arguments: u32,
    pub threads: u32,
    /// A hint of how many groups should fit on one of a GPU's multiprocessors, or zero.
    pub resident_groups: u32,
    /// The type of each `Reg`.
    pub types: Vec<Type>,
    pub body: Block,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Block {
    pub statements: Vec<Statement>,
    /// What the block hands to the statement that holds it.
    pub yields: Vec<Reg>,
}

/// Where the lanes of a load or store are. With a scalar `index` they are consecutive elements from
/// there; with a vector `index` each lane has its own. A GPU may assume that a consecutive access
/// is aligned to its whole size, up to 16 bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Access {
    pub memory: Memory,
    /// `I32` or `I64`.
    pub index: Reg,
    /// A `Bool` for each lane, or one for all. Lanes that are off touch no memory and load zero.
    pub mask: Option<Reg>,
}

/// A value that a loop hands from one iteration to the next, by yielding it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Carried {
    pub initial: Reg,
    /// Its name inside the loop.
    pub current: Reg,
    /// Its name after the loop.
    pub result: Reg,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Statement {
    Let(Reg, Inst),
    /// Where lanes of one store share an index, the last of them wins.
    Store(Access, Reg),
    /// On GPUs, applies an op to an element in one step: `Add`, `Maximum`, `Minimum`, `And`, `Or` or
    /// `Xor`, on one integer of 32 or 64 bits. A memory takes only one op, and unless its elements are
    /// `U32`s, no loads or stores. A load may miss what other groups have applied.
    Atomic(Binary, Access, Reg),
    /// Runs while `counter < end`, perhaps not at all. `step` is positive.
    For {
        counter: Reg,
        start: Reg,
        end: Reg,
        step: Reg,
        carried: Vec<Carried>,
        body: Block,
    },
    /// `condition` yields one scalar `Bool`. Values that it defines are not visible in `body`.
    While {
        carried: Vec<Carried>,
        condition: Block,
        body: Block,
    },
    If {
        condition: Reg,
        then: Block,
        otherwise: Block,
        results: Vec<Reg>,
    },
    /// Waits for the group's threads, and makes their earlier stores visible to each other.
    Barrier,
    /// A hint that an element will be read soon. The index may be out of range.
    Prefetch(Memory, Reg),
    /// Only for a target that has tensor cores.
    Tensor(TensorOp),
}

/// Computes one value, of the type that `Kernel::types` gives. Operands have the result's lanes,
/// and types decide between signed, unsigned and float forms.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Inst {
    /// The same bits in every lane.
    Constant(u64),
    /// The integers 0, 1, 2, ... across the lanes.
    LaneIndex,
    /// An integer that the launch passes.
    Argument(u32),
    /// This group's number in the launch.
    Group,
    /// This thread's number in its group.
    Thread,

    Load(Access),

    Unary(Unary, Reg),
    Binary(Binary, Reg, Reg),
    /// `a * b + c`, rounded once. On a CPU `c` may be `I32`s, and `a` and `b` as many bytes of 8- or
    /// 16-bit integers. Each lane then takes in the products of all the parts that lie in it, and wraps.
    Fma(Reg, Reg, Reg),
    /// `Fma` where the device has one. Elsewhere it rounds twice, rather than emulate that.
    LooseFma(Reg, Reg, Reg),
    /// With a NaN operand only `Ne` holds.
    Compare(Direction, Reg, Reg),
    /// The condition has one lane or the result's lanes.
    Select(Reg, Reg, Reg),
    /// Between numbers, and from `Bool`. Integers wrap; results that are floats round to nearest
    /// even; a float becomes an integer by truncation, and gives any value if out of range.
    Convert(Reg),
    /// Between types of the same total size.
    Bitcast(Reg),

    /// A scalar in every lane.
    Splat(Reg),
    /// The lanes of the operands, which have one type, one after another.
    Concat(SmallVec<[Reg; 4]>),
    /// Picks lanes from two values of one type, numbered as if concatenated. It may pick just one.
    Shuffle(Reg, Reg, Box<[u16]>),

    /// The value that the given lane (a `U32`) of this subgroup holds. All its threads take part.
    SubgroupRead(Reg, Reg),
    /// A `U32` whose bit `i` is the `Bool` that lane `i` of this subgroup holds. All take part.
    SubgroupBallot(Reg),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum Unary {
    Negate,
    /// Floats only.
    Abs,
    Not,
    PopCount,
    LeadingZeros,
    Sqrt,
    Floor,
    Ceil,
    Truncate,
    RoundEven,
    /// A GPU's own instructions for `F32`, good to about 2 ULP. They may flush subnormals to zero.
    FastExp2,
    FastLog2,
    FastReciprocal,
    FastRsqrt,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum Binary {
    /// Integers wrap.
    Add,
    Subtract,
    Multiply,
    /// Integers round toward zero. Their divisor is never zero, and they never overflow.
    Divide,
    /// Integers only, with `Divide`'s rules.
    Remainder,
    /// For floats, NaN if either is, and +0 above -0.
    Maximum,
    Minimum,
    /// `if a > b { a } else { b }` on floats, and unspecified if either is NaN: one instruction.
    FastMaximum,
    FastMinimum,
    And,
    Or,
    Xor,
    /// The count has the value's type, and is below its width.
    ShiftLeft,
    /// Arithmetic for signed types.
    ShiftRight,
}
