//! Runs one group of a kernel.

use itertools::Itertools;
use millstream_kernel::{Access, Block, Carried, Inst, Kernel, Memory, Reg, Statement, Type};
use parking_lot::MutexGuard;

use super::scalars::{self, from_bytes, to_bytes};
use super::shared::Shared;
use super::tensor::Background;

pub const SUBGROUP: usize = 32;

pub struct Group<'a> {
    pub kernel: &'a Kernel,
    number: u64,
    arguments: &'a [i64],
    /// A group holds them until it ends, or waits for another.
    pub buffers: MutexGuard<'a, Vec<Vec<u8>>>,
    pub locals: Vec<Shared>,
    /// For each register, the lanes of each thread in turn.
    values: Vec<Vec<u64>>,
    pub background: Background,
}

pub fn run(kernel: &Kernel, number: u64, arguments: &[i64], buffers: MutexGuard<Vec<Vec<u8>>>) {
    let threads = kernel.threads as usize;
    let locals = kernel.locals.iter().map(|it| Shared::new(it.elements * it.scalar.bytes()));
    let values = kernel.types.iter().map(|ty| vec![0; threads * usize::from(ty.lanes)]);
    let (locals, values, background) = (locals.collect(), values.collect(), Background::default());
    let mut group = Group { kernel, number, arguments, buffers, locals, values, background };
    group.block(&kernel.body, &(0..threads).collect_vec(), []);
}

impl Group<'_> {
    pub fn ty(&self, reg: Reg) -> Type {
        self.kernel.types[reg.0 as usize]
    }

    pub fn lanes(&self, reg: Reg, thread: usize) -> &[u64] {
        let count = usize::from(self.ty(reg).lanes);
        &self.values[reg.0 as usize][thread * count..][..count]
    }

    /// A lane of a vector, or a scalar that stands for all lanes.
    fn lane(&self, reg: Reg, thread: usize, lane: usize) -> u64 {
        let lanes = self.lanes(reg, thread);
        lanes[lane.min(lanes.len() - 1)]
    }

    pub fn integer(&self, reg: Reg, thread: usize, lane: usize) -> i128 {
        self.ty(reg).scalar.integer_from_bits(self.lane(reg, thread, lane))
    }

    pub fn set(&mut self, reg: Reg, thread: usize, lanes: &[u64]) {
        self.values[reg.0 as usize][thread * lanes.len()..][..lanes.len()].copy_from_slice(lanes);
    }

    pub fn assign(&mut self, threads: &[usize], moves: impl IntoIterator<Item = (Reg, Reg)>) {
        let moves = moves.into_iter().cartesian_product(threads);
        let moves = moves.map(|((to, from), &it)| (to, it, self.lanes(from, it).to_vec()));
        for (to, thread, lanes) in moves.collect_vec() {
            self.set(to, thread, &lanes);
        }
    }

    fn block(&mut self, block: &Block, threads: &[usize], into: impl IntoIterator<Item = Reg>) {
        if !threads.is_empty() {
            block.statements.iter().for_each(|statement| self.statement(statement, threads));
            self.assign(threads, into.into_iter().zip(block.yields.iter().copied()));
        }
    }

    fn statement(&mut self, statement: &Statement, threads: &[usize]) {
        match statement {
            Statement::Let(reg, Inst::Load(access)) => {
                threads.iter().for_each(|&thread| self.load(*reg, access, thread));
            }
            Statement::Let(reg, inst) => self.compute(*reg, inst, threads),
            Statement::Store(access, value) => {
                threads.iter().for_each(|&thread| self.store(access, *value, thread));
            }
            Statement::For { counter, start, end, step, carried, body } => {
                self.assign(threads, [(*counter, *start)]);
                self.iterate(carried, threads, |group, active| {
                    active
                        .retain(|&it| group.integer(*counter, it, 0) < group.integer(*end, it, 0));
                    group.block(body, active, carried.iter().map(|it| it.current));
                    let next = Inst::Binary(millstream_kernel::Binary::Add, *counter, *step);
                    group.compute(*counter, &next, active);
                });
            }
            Statement::While { carried, condition, body } => {
                self.iterate(carried, threads, |group, active| {
                    group.block(condition, active, []);
                    active.retain(|&thread| group.lane(condition.yields[0], thread, 0) == 1);
                    group.block(body, active, carried.iter().map(|it| it.current));
                });
            }
            Statement::If { condition, then, otherwise, results } => {
                let (yes, no): (Vec<_>, Vec<_>) =
                    threads.iter().partition(|&&thread| self.lane(*condition, thread, 0) == 1);
                self.block(then, &yes, results.iter().copied());
                self.block(otherwise, &no, results.iter().copied());
            }
            Statement::Barrier => {
                assert_eq!(threads.len(), self.kernel.threads as usize, "threads miss a barrier");
                self.locals.iter_mut().for_each(Shared::barrier);
            }
            Statement::Atomic(op, access, value) => {
                threads.iter().for_each(|&thread| self.atomic(*op, access, *value, thread));
            }
            Statement::Prefetch(..) => {}
            Statement::Tensor(op) => self.tensor(op, threads),
        }
    }

    /// Calls `round` until it has dropped every thread.
    fn iterate(
        &mut self,
        carried: &[Carried],
        threads: &[usize],
        round: impl Fn(&mut Self, &mut Vec<usize>),
    ) {
        self.assign(threads, carried.iter().map(|it| (it.current, it.initial)));
        let mut active = threads.to_vec();
        while !active.is_empty() {
            round(self, &mut active);
        }
        self.assign(threads, carried.iter().map(|it| (it.result, it.current)));
    }

    fn compute(&mut self, reg: Reg, inst: &Inst, threads: &[usize]) {
        let (ty, mut lanes) = (self.ty(reg), Vec::new());
        for &thread in threads {
            lanes.clear();
            match inst {
                Inst::Bitcast(x) => {
                    let bytes = to_bytes(self.ty(*x).scalar, self.lanes(*x, thread));
                    lanes.extend(from_bytes(ty.scalar, &bytes));
                }
                Inst::Concat(parts) => {
                    lanes.extend(parts.iter().flat_map(|&x| self.lanes(x, thread)))
                }
                _ => lanes.extend((0..ty.lanes.into()).map(|i| self.lane_of(ty, inst, thread, i))),
            }
            self.set(reg, thread, &lanes);
        }
    }

    fn lane_of(&self, ty: Type, inst: &Inst, thread: usize, lane: usize) -> u64 {
        let (of, scalar_of) = (|reg| self.lane(reg, thread, lane), |reg| self.ty(reg).scalar);
        match *inst {
            Inst::Constant(bits) => bits,
            Inst::LaneIndex => lane as u64,
            Inst::Argument(i) => self.arguments[i as usize] as u64 & ty.scalar.all_ones(),
            Inst::Group => self.number,
            Inst::Thread => thread as u64,
            Inst::Unary(op, x) => scalars::unary(op, ty.scalar, of(x)),
            Inst::Binary(op, x, y) => scalars::binary(op, ty.scalar, of(x), of(y)),
            Inst::Fma(x, y, z) | Inst::LooseFma(x, y, z) => {
                scalars::fma(ty.scalar, [x, y, z].map(of))
            }
            Inst::Compare(how, x, y) => scalars::compare(how, scalar_of(x), of(x), of(y)),
            Inst::Select(condition, x, y) => of(if of(condition) == 1 { x } else { y }),
            Inst::Convert(x) => scalars::convert(scalar_of(x), ty.scalar, of(x)),
            Inst::Splat(x) => of(x),
            Inst::Shuffle(x, y, ref picks) => match picks[lane].checked_sub(self.ty(x).lanes) {
                Some(pick) => self.lane(y, thread, pick.into()),
                None => self.lane(x, thread, picks[lane].into()),
            },
            Inst::SubgroupBallot(x) => {
                (0..SUBGROUP).map(|i| self.lane(x, thread - thread % SUBGROUP + i, 0) << i).sum()
            }
            Inst::SubgroupRead(x, source) => {
                self.lane(x, thread - thread % SUBGROUP + of(source) as usize % SUBGROUP, lane)
            }
            Inst::Load(_) | Inst::Bitcast(_) | Inst::Concat(_) => unreachable!(),
        }
    }

    /// The byte where a lane of an access starts, unless it is masked off.
    pub fn locate(&self, access: &Access, ty: Type, thread: usize, lane: usize) -> Option<usize> {
        access.mask.is_none_or(|mask| self.lane(mask, thread, lane) == 1).then(|| {
            let size = ty.scalar.bytes();
            let start = usize::try_from(self.integer(access.index, thread, lane)).unwrap() * size;
            if self.ty(access.index).is_vector() {
                return start;
            }
            assert!(start.is_multiple_of(1 << (ty.bytes() | 16).trailing_zeros()), "{access:?}");
            start + lane * size
        })
    }

    pub fn load(&mut self, reg: Reg, access: &Access, thread: usize) {
        let ty = self.ty(reg);
        let lanes = (0..ty.lanes.into()).map(|lane| {
            let Some(start) = self.locate(access, ty, thread, lane) else { return 0 };
            let range = start..start + ty.scalar.bytes();
            let bytes = match access.memory {
                Memory::Buffer(i) => &self.buffers[i as usize][range],
                Memory::Local(i) => self.locals[i as usize].read(thread, range),
            };
            from_bytes(ty.scalar, bytes)[0]
        });
        let lanes = lanes.collect_vec();
        self.set(reg, thread, &lanes);
    }

    fn atomic(
        &mut self,
        op: millstream_kernel::Binary,
        access: &Access,
        value: Reg,
        thread: usize,
    ) {
        let (ty, value) = (self.ty(value), self.lane(value, thread, 0));
        let Some(start) = self.locate(access, ty, thread, 0) else { return };
        let bytes = match access.memory {
            Memory::Buffer(i) => &mut self.buffers[i as usize][start..][..ty.bytes()],
            Memory::Local(i) => self.locals[i as usize].share(start..start + ty.bytes()),
        };
        let new = scalars::binary(op, ty.scalar, from_bytes(ty.scalar, bytes)[0], value);
        bytes.copy_from_slice(&to_bytes(ty.scalar, &[new]));
    }

    pub fn store(&mut self, access: &Access, value: Reg, thread: usize) {
        let ty = self.ty(value);
        let bytes = to_bytes(ty.scalar, self.lanes(value, thread));
        for (lane, bytes) in bytes.chunks(ty.scalar.bytes()).enumerate() {
            let Some(start) = self.locate(access, ty, thread, lane) else { continue };
            match access.memory {
                Memory::Buffer(i) => {
                    self.buffers[i as usize][start..][..bytes.len()].copy_from_slice(bytes);
                }
                Memory::Local(i) => self.locals[i as usize].write(thread, start, bytes),
            }
        }
    }
}
