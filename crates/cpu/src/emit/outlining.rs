//! Prints a rare branch that a kernel has many times once more, as a function that the rest call.
//!
//! A sine's reduction of huge angles is most of its code, and LLVM's time goes by the amount of code.
//! The function has the branch's own instructions, so results keep their bits. Kernels share nothing,
//! since each one's image is cached alone.

use std::collections::HashMap;

use itertools::Itertools;
use millstream_kernel::{Block, Inst, Reg, Statement, Type};
use millstream_runtime::Result;

use super::Function;
use super::value::{Name, Ty, Value};

/// A shorter branch is hardly longer than the call.
const LEAST_STATEMENTS: usize = 64;
/// So many copies stay in line, which leaves the loops of a few sines without any call.
const INLINE_COPIES: usize = 4;

/// What two branches have in common if they compute the same function.
#[derive(PartialEq, Eq, Hash)]
struct Formula {
    /// For each register in the order of appearance, where it comes from.
    registers: Vec<(Type, Source)>,
    yields: Vec<Reg>,
}

#[derive(PartialEq, Eq, Hash)]
enum Source {
    Parameter,
    Constant(Name),
    Computed(Inst),
}

struct Outlined<'a> {
    name: String,
    block: &'a Block,
    parameters: Vec<Reg>,
}

/// One kernel's branches so far.
#[derive(Default)]
pub(super) struct Branches<'a> {
    /// How often each has been met, and the position of its function if it has one.
    met: HashMap<Formula, (usize, Option<usize>)>,
    functions: Vec<Outlined<'a>>,
}

pub(super) struct Call {
    function: usize,
    arguments: Vec<Value>,
}

impl<'a> Function<'a> {
    /// The call that stands for `then`, if that only computes and has been met often enough.
    pub(super) fn outline(&mut self, [then, otherwise]: [&'a Block; 2]) -> Option<Call> {
        if then.statements.len() < LEAST_STATEMENTS || !otherwise.statements.is_empty() {
            return None;
        }
        let (formula, parameters) = self.formula(then)?;
        let arguments = parameters.iter().map(|&reg| self.get(reg)).collect();
        let Branches { met, functions } = &mut self.branches;
        let (count, function) = met.entry(formula).or_default();
        *count += 1;
        let add = || {
            functions.push(Outlined { name: self.out.function_name(), block: then, parameters });
            functions.len() - 1
        };
        (*count > INLINE_COPIES)
            .then(|| Call { function: *function.get_or_insert_with(add), arguments })
    }

    /// Returns what the branch yields.
    pub(super) fn call(&mut self, Call { function, arguments }: &Call) -> Vec<Value> {
        let Outlined { name, block, .. } = &self.branches.functions[*function];
        let (types, tuple) = self.yielded_types(block);
        let (all, arguments) =
            (self.out.reserve(Ty::POINTER).bare(), arguments.iter().format(", "));
        self.out.effect(format_args!("{all} = call fastcc {tuple} {name}({arguments})"));
        let part = |(at, ty)| self.out.define(ty, format_args!("extractvalue {tuple} {all}, {at}"));
        types.into_iter().enumerate().map(part).collect()
    }

    /// Prints the functions, once the kernel has ended. They take its `attributes`.
    pub(super) fn define_outlined(&mut self, attributes: &str) -> Result<()> {
        for Outlined { name, block, parameters } in std::mem::take(&mut self.branches.functions) {
            let parameters = parameters.into_iter().map(|reg| self.reserve(reg)).join(", ");
            let ((_, tuple), entry) = (self.yielded_types(block), self.out.label());
            self.out.line(format_args!(
                "\ndefine internal fastcc {tuple} {name}({parameters}) {attributes} {{"
            ));
            self.out.start(entry);
            let mut all = Ty::POINTER.poison().bare();
            for (at, value) in self.block(block)?.into_iter().enumerate() {
                let insertion = format_args!("insertvalue {tuple} {all}, {value}, {at}");
                all = self.out.define(Ty::POINTER, insertion).bare();
            }
            self.out.line(format_args!("  ret {tuple} {all}\n}}"));
        }
        Ok(())
    }

    /// The types, and the structure that holds them all.
    fn yielded_types(&self, block: &Block) -> (Vec<Ty>, String) {
        let types = block.yields.iter().map(|&reg| Ty::from(self.type_of(reg))).collect_vec();
        let tuple = format!("{{{}}}", types.iter().format(", "));
        (types, tuple)
    }

    /// With the registers that are its parameters. `None` if the block touches the kernel's memory.
    fn formula(&self, block: &Block) -> Option<(Formula, Vec<Reg>)> {
        let (mut registers, mut parameters, mut numbers) = (Vec::new(), Vec::new(), HashMap::new());
        let mut number = |reg: Reg, computed: Option<Inst>| {
            *numbers.entry(reg).or_insert_with(|| {
                let source = match (computed, self.get(reg).name) {
                    (Some(inst), _) => Source::Computed(inst),
                    (None, Name::Numbered(_) | Name::Parameter(_)) => {
                        parameters.push(reg);
                        Source::Parameter
                    }
                    (None, constant) => Source::Constant(constant),
                };
                registers.push((self.type_of(reg), source));
                Reg(registers.len() as u32 - 1)
            })
        };
        for statement in &block.statements {
            let Statement::Let(result, inst) = statement else { return None };
            if matches!(inst, Inst::Load(_) | Inst::Argument(_) | Inst::Group) {
                return None;
            }
            let mut inst = inst.clone();
            inst.operands_mut().into_iter().for_each(|reg| *reg = number(*reg, None));
            number(*result, Some(inst));
        }
        let yields = block.yields.iter().map(|&reg| number(reg, None)).collect();
        Some((Formula { registers, yields }, parameters))
    }
}
