//! Checks that a kernel keeps the IR's rules on scopes, types and memory.

use crate::{
    Access, Binary, Block, Carried, Inst, Kernel, Memory, Reg, Scalar, Statement, Type, Unary,
};

/// The first rule that a kernel breaks.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("invalid kernel: {0}")]
pub struct InvalidKernel(String);

type Result<T = ()> = std::result::Result<T, InvalidKernel>;

macro_rules! ensure {
    ($holds:expr, $($message:tt)*) => {
        if !$holds {
            return Err(InvalidKernel(format!($($message)*)));
        }
    };
}

impl Kernel {
    pub fn verify(&self) -> Result {
        let buffers = self.buffers.iter().map(|buffer| buffer.scalar);
        let mut stored = buffers.chain(self.locals.iter().map(|local| local.scalar));
        ensure!(stored.all(|scalar| scalar != Scalar::Bool), "memory holds bool");
        ensure!(self.threads > 0, "a group has no threads");
        ensure!(self.types.iter().all(|ty| ty.lanes > 0), "a type has no lanes");
        let states = vec![State::Undefined; self.types.len()];
        Verifier { kernel: self, states, scope: Vec::new() }.block(&self.body, &[])
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Undefined,
    Visible,
    Expired,
}

struct Verifier<'a> {
    kernel: &'a Kernel,
    states: Vec<State>,
    /// The visible registers, in order of definition.
    scope: Vec<Reg>,
}

impl Verifier<'_> {
    fn define(&mut self, reg: Reg) -> Result<Type> {
        let state = self.states.get(reg.0 as usize);
        ensure!(state == Some(&State::Undefined), "{reg} is defined twice, or has no type");
        self.states[reg.0 as usize] = State::Visible;
        self.scope.push(reg);
        self.read(reg)
    }

    fn read(&self, reg: Reg) -> Result<Type> {
        ensure!(self.states.get(reg.0 as usize) == Some(&State::Visible), "{reg} is not in scope");
        Ok(self.kernel.types[reg.0 as usize])
    }

    fn expect(&self, reg: Reg, expected: Type) -> Result {
        let ty = self.read(reg)?;
        ensure!(ty == expected, "{reg} is {ty}, and should be {expected}");
        Ok(())
    }

    fn scoped(&mut self, check: impl FnOnce(&mut Self) -> Result) -> Result {
        let outside = self.scope.len();
        check(self)?;
        for reg in self.scope.drain(outside..) {
            self.states[reg.0 as usize] = State::Expired;
        }
        Ok(())
    }

    fn block(&mut self, block: &Block, yields: &[Type]) -> Result {
        ensure!(block.yields.len() == yields.len(), "a block should yield {} values", yields.len());
        self.scoped(|this| {
            block.statements.iter().try_for_each(|statement| this.statement(statement))?;
            block.yields.iter().zip(yields).try_for_each(|(&reg, &ty)| this.expect(reg, ty))
        })
    }

    fn statement(&mut self, statement: &Statement) -> Result {
        match statement {
            Statement::Let(reg, inst) => {
                let operands = inst.operands().into_iter().map(|operand| self.read(operand));
                let operands = operands.collect::<Result<Vec<_>>>()?;
                let ty = self.define(*reg)?;
                if let Inst::Load(access) = inst {
                    return self.access(access, ty);
                }
                let is_valid = self.is_well_typed(inst, &operands, ty);
                ensure!(is_valid, "{reg}: {ty} = {inst:?} has operands {operands:?}");
            }
            Statement::Store(access, value) | Statement::Atomic(_, access, value) => {
                self.access(access, self.read(*value)?)?;
                if let Memory::Buffer(buffer) = access.memory {
                    ensure!(
                        self.kernel.buffers[buffer as usize].written,
                        "buffer{buffer} is read-only"
                    );
                }
            }
            Statement::Prefetch(memory, index) => {
                let ty = self.element(*memory)?.into();
                self.access(&Access { memory: *memory, index: *index, mask: None }, ty)?;
            }
            Statement::Barrier => {}
            Statement::Tensor(op) => {
                op.operands().into_iter().try_for_each(|reg| self.read(reg).map(drop))?;
                op.result().map(|reg| self.define(reg)).transpose()?;
            }
            Statement::For { counter, start, end, step, carried, body } => {
                let ty = self.read(*start)?;
                ensure!(ty.scalar.is_integer() && ty.lanes == 1, "a loop counts in {ty}");
                self.expect(*end, ty)?;
                self.expect(*step, ty)?;
                self.carrying(carried, |this, types| {
                    this.define(*counter)?;
                    this.expect(*counter, ty)?;
                    this.block(body, types)
                })?;
            }
            Statement::While { carried, condition, body } => {
                self.carrying(carried, |this, types| {
                    this.block(condition, &[Scalar::Bool.into()])?;
                    this.block(body, types)
                })?;
            }
            Statement::If { condition, then, otherwise, results } => {
                self.expect(*condition, Scalar::Bool.into())?;
                let types = results.iter().filter_map(|reg| self.kernel.types.get(reg.0 as usize));
                let types: Vec<Type> = types.copied().collect();
                self.block(then, &types)?;
                self.block(otherwise, &types)?;
                results.iter().try_for_each(|&reg| self.define(reg).map(drop))?;
            }
        }
        Ok(())
    }

    fn carrying(
        &mut self,
        carried: &[Carried],
        inside: impl FnOnce(&mut Self, &[Type]) -> Result,
    ) -> Result {
        let types = carried.iter().map(|it| self.read(it.initial)).collect::<Result<Vec<_>>>()?;
        let define_all = |this: &mut Self, name: fn(&Carried) -> Reg| {
            carried.iter().map(name).zip(&types).try_for_each(|(reg, &ty)| {
                this.define(reg)?;
                this.expect(reg, ty)
            })
        };
        self.scoped(|this| {
            define_all(this, |it| it.current)?;
            inside(this, &types)
        })?;
        define_all(self, |it| it.result)
    }

    fn element(&self, memory: Memory) -> Result<Scalar> {
        let scalar = match memory {
            Memory::Buffer(buffer) => self.kernel.buffers.get(buffer as usize).map(|it| it.scalar),
            Memory::Local(local) => self.kernel.locals.get(local as usize).map(|it| it.scalar),
        };
        scalar.ok_or_else(|| InvalidKernel(format!("{memory} is not declared")))
    }

    fn access(&self, access: &Access, value: Type) -> Result {
        let Access { memory, index, mask } = *access;
        ensure!(self.element(memory)? == value.scalar, "{memory} is accessed as {value}");
        let fits = |ty: Type| ty.lanes == 1 || ty.lanes == value.lanes;
        let ty = self.read(index)?;
        let is_index = matches!(ty.scalar, Scalar::I32 | Scalar::I64);
        ensure!(is_index && fits(ty), "{index}: {ty} is the index of a {value}");
        if let Some(mask) = mask {
            let ty = self.read(mask)?;
            ensure!(ty.scalar == Scalar::Bool && fits(ty), "{mask}: {ty} is the mask of a {value}");
        }
        Ok(())
    }

    fn is_well_typed(&self, inst: &Inst, operands: &[Type], ty: Type) -> bool {
        let scalar = ty.scalar;
        let all_match = |operands: &[Type]| operands.iter().all(|&operand| operand == ty);
        let is_position = scalar.is_integer() && ty.lanes == 1;
        match inst {
            Inst::Constant(bits) => *bits <= scalar.all_ones(),
            Inst::LaneIndex => scalar.is_integer(),
            Inst::Argument(position) => is_position && *position < self.kernel.arguments,
            Inst::Group | Inst::Thread => is_position,
            Inst::Load(_) => true,
            Inst::Unary(op, _) => all_match(operands) && unary_takes(*op, scalar),
            Inst::Binary(op, ..) => all_match(operands) && binary_takes(*op, scalar),
            Inst::Fma(..) if scalar == Scalar::I32 => {
                let is_packed = |factor: &Type| {
                    factor.scalar.is_integer()
                        && factor.lanes > ty.lanes
                        && factor.bytes() == ty.bytes()
                };
                operands[..2].iter().all(is_packed)
                    && operands[0].lanes == operands[1].lanes
                    && operands[2] == ty
            }
            Inst::Fma(..) | Inst::LooseFma(..) => all_match(operands) && is_real(scalar),
            Inst::Compare(..) => {
                operands[0] == operands[1]
                    && !is_half(operands[0].scalar)
                    && ty == operands[0].with_scalar(Scalar::Bool)
            }
            Inst::Select(..) => {
                operands[0].scalar == Scalar::Bool
                    && [1, ty.lanes].contains(&operands[0].lanes)
                    && all_match(&operands[1..])
            }
            Inst::Convert(_) => {
                let pair = [operands[0].scalar, scalar];
                operands[0].lanes == ty.lanes
                    && scalar != Scalar::Bool
                    && (!pair.into_iter().any(is_half) || pair.contains(&Scalar::F32))
            }
            Inst::Bitcast(_) => {
                let bits = |ty: Type| ty.scalar.bits() * u32::from(ty.lanes);
                bits(operands[0]) == bits(ty)
            }
            Inst::Splat(_) => operands[0] == scalar.into(),
            Inst::Concat(_) => {
                let lanes: usize = operands.iter().map(|part| usize::from(part.lanes)).sum();
                lanes == usize::from(ty.lanes)
                    && operands.iter().all(|&part| part == operands[0].with_scalar(scalar))
            }
            Inst::Shuffle(_, _, picks) => {
                operands[0] == operands[1]
                    && operands[0].scalar == scalar
                    && picks.len() == usize::from(ty.lanes)
                    && picks.iter().all(|pick| pick / 2 < operands[0].lanes)
            }
            Inst::SubgroupBallot(_) => {
                operands == [Scalar::Bool.into()] && ty == Scalar::U32.into()
            }
            Inst::SubgroupRead(..) => operands == [ty, Scalar::U32.into()],
        }
    }
}

fn is_half(scalar: Scalar) -> bool {
    matches!(scalar, Scalar::F16 | Scalar::Bf16)
}

/// Whether this is a float that has arithmetic.
fn is_real(scalar: Scalar) -> bool {
    matches!(scalar, Scalar::F32 | Scalar::F64)
}

fn unary_takes(op: Unary, scalar: Scalar) -> bool {
    match op {
        Unary::Negate => scalar.is_integer() || is_real(scalar),
        Unary::Not => !scalar.is_float(),
        Unary::PopCount | Unary::LeadingZeros => scalar.is_integer(),
        _ => is_real(scalar),
    }
}

fn binary_takes(op: Binary, scalar: Scalar) -> bool {
    match op {
        Binary::And | Binary::Or | Binary::Xor => !scalar.is_float(),
        Binary::Remainder | Binary::ShiftLeft | Binary::ShiftRight => scalar.is_integer(),
        Binary::FastMaximum | Binary::FastMinimum => is_real(scalar),
        _ => scalar.is_integer() || is_real(scalar),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Builder;

    #[test]
    fn each_broken_rule_is_named() {
        let mut b = Builder::new(1);
        let data = b.buffer(Scalar::F32, true);
        let index = b.argument(Scalar::I32);
        let value = b.load(data, index, 4, None);
        let root = b.sqrt(value);
        b.store(data, index, root, None);
        let kernel = b.finish();
        assert_eq!(kernel.verify(), Ok(()));

        let broken = |damage: fn(&mut Kernel), expected: &str| {
            let mut kernel = kernel.clone();
            damage(&mut kernel);
            let error = kernel.verify().unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        };
        broken(|kernel| kernel.buffers[0].written = false, "read-only");
        broken(|kernel| kernel.buffers[0].scalar = Scalar::F64, "accessed as f32x4");
        broken(|kernel| kernel.body.statements.swap(1, 2), "not in scope");
        broken(|kernel| kernel.types[0].scalar = Scalar::U8, "is the index");
        broken(|kernel| kernel.types[2].lanes = 8, "Sqrt");
    }
}
