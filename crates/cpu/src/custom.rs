//! Users' kernels, in LLVM IR.

use std::fmt::Write;
use std::sync::Arc;

use itertools::Itertools;
use millstream_graph::DType;
use millstream_runtime::backend::Queue;
use millstream_runtime::custom::{Bound, LoadedKernel, LoadedModule, Parameter, Signature};
use millstream_runtime::{Error, Result};

use crate::code::{self, Code};
use crate::llvm::{Llvm, Output};
use crate::memory::address_of;
use crate::threads::ThreadPool;
use crate::{Isa, link};

pub(crate) struct Module {
    llvm: &'static Llvm,
    isa: Isa,
    source: String,
    threads: Arc<ThreadPool>,
}

struct Kernel {
    code: Code,
    threads: Arc<ThreadPool>,
}

/// The families of intrinsics that belong to a kind of processor.
const FAMILIES: &str = "aarch64 amdgcn arm bpf dx hexagon loongarch mips nvvm ppc r600 riscv s390 spv ve wasm x86 xcore";

/// The intrinsics of a processor that the code generator can select with no further features.
fn own_intrinsics(isa: Isa) -> impl Iterator<Item = &'static str> {
    let common = "x86.sse. x86.sse2. x86.sse3. x86.ssse3. x86.sse41. x86.sse42. x86.avx. x86.avx2. \
                  x86.fma. x86.bmi. x86.vcvtp x86.rdtsc x86.addcarry. x86.subborrow.";
    let lists = match isa {
        Isa::Avx2 => [common, ""],
        Isa::Avx512 => [common, "x86.avx512."],
        Isa::Neon => ["aarch64.neon.", ""],
    };
    lists.into_iter().flat_map(str::split_whitespace)
}

/// What in a line LLVM would answer by ending the process. A source that names features of its own
/// may use any intrinsic of the processor's family.
fn fatal_part(line: &str, isa: Isa, names_features: bool) -> Option<String> {
    let unquoted = line.split('"').step_by(2).join(" ");
    let code = unquoted.split(';').next().unwrap_or_default();
    let is_in_name =
        |character: char| character.is_alphanumeric() || "%@!$._-:".contains(character);
    code.split(|character| !is_in_name(character)).find_map(|word| {
        if word == "asm" {
            return Some("inline assembly is not allowed".into());
        }
        let name = word.strip_prefix("@llvm.")?;
        let (family, _) = name.split_once('.')?;
        let is_own = |own: &str| name.starts_with(own) || names_features && own.starts_with(family);
        (FAMILIES.split(' ').contains(&family) && !own_intrinsics(isa).any(is_own))
            .then(|| format!("{word} is not an intrinsic of {}", isa.name()))
    })
}

impl Module {
    pub fn compile(
        llvm: &'static Llvm,
        isa: Isa,
        source: &str,
        threads: Arc<ThreadPool>,
    ) -> Result<Self> {
        if source.contains('\0') {
            return Err(Error::Invalid("the source holds a zero byte".into()));
        }
        let names_features =
            ["\"target-features\"", "\"target-cpu\""].iter().any(|name| source.contains(name));
        for (number, line) in (1..).zip(source.lines()) {
            if let Some(fault) = fatal_part(line, isa, names_features) {
                return Err(Error::Invalid(format!("line {number}: {fault}")));
            }
        }
        // On the user's first line, so that errors have the user's line numbers.
        let source = format!("target triple = \"{}\" {source}\n", isa.triple());
        llvm.compile(isa, source.clone(), Output::VerifiedObject)?;
        Ok(Self { llvm, isa, source, threads })
    }

    /// The types of the parameters of a function that the source defines.
    fn parameters_of(&self, name: &str) -> Option<Vec<String>> {
        let code = self.source.lines().filter_map(|line| line.split(';').next()).join(" ");
        let headers = code.split("define ").skip(1).filter_map(|rest| rest.split_once('@'));
        let list = headers
            .filter_map(|(_, rest)| rest.strip_prefix(name)?.trim_start().strip_prefix('('))
            .next()?;
        let mut depth = 0;
        let outermost = list.chars().filter_map(|character| {
            depth += i32::from(character == '(') - i32::from(character == ')');
            (depth <= 0).then_some((depth, character))
        });
        let list: String = outermost
            .take_while(|&(depth, _)| depth == 0)
            .map(|(_, character)| character)
            .collect();
        Some(
            list.split(',')
                .filter_map(|parameter| Some(parameter.split_whitespace().next()?.into()))
                .collect(),
        )
    }
}

fn type_of(parameter: &Parameter) -> String {
    match *parameter {
        Parameter::Read(_) | Parameter::Write(_) => "ptr".into(),
        Parameter::Scalar(DType::F16) => "half".into(),
        Parameter::Scalar(DType::Bf16) => "bfloat".into(),
        Parameter::Scalar(DType::F32) => "float".into(),
        Parameter::Scalar(DType::F64) => "double".into(),
        Parameter::Scalar(integer) => format!("i{}", integer.bits()),
    }
}

/// A `code::Entry` that calls the kernel. Its table has the arguments, then the grid's first two sizes.
fn entry(name: &str, types: &[String]) -> String {
    let count = types.len() - 3;
    let section = link::section_name(0);
    let mut text = format!(
        "define void @millstream.entry(ptr %table, ptr %scratch, i64 %group) section \"{section}\" {{\n"
    );
    for (slot, ty) in types[..count].iter().map(String::as_str).chain(["i64"; 2]).enumerate() {
        let _ = writeln!(
            text,
            "%at{slot} = getelementptr i64, ptr %table, i64 {slot}\n%v{slot} = load {ty}, ptr %at{slot}"
        );
    }
    let (width, height) = (count, count + 1);
    let arguments =
        types[..count].iter().enumerate().map(|(slot, ty)| format!("{ty} %v{slot}, ")).join("");
    text + &format!(
        "%wide0 = urem i64 %group, %v{width}\n%row = udiv i64 %group, %v{width}
        %wide1 = urem i64 %row, %v{height}\n%wide2 = udiv i64 %row, %v{height}
        %x = trunc i64 %wide0 to i32\n%y = trunc i64 %wide1 to i32\n%z = trunc i64 %wide2 to i32
        call void @{name}({arguments}i32 %x, i32 %y, i32 %z)\nret void\n}}\n"
    )
}

impl LoadedModule for Module {
    fn kernel(
        &self,
        &Signature { name, parameters, .. }: &Signature,
    ) -> Result<Arc<dyn LoadedKernel>> {
        let defined = self
            .parameters_of(name)
            .ok_or_else(|| Error::Invalid(format!("the module defines no {name}")))?;
        let types = parameters.iter().map(type_of).chain(vec!["i32".into(); 3]).collect_vec();
        if defined != types {
            let (defined, types) = (defined.join(", "), types.join(", "));
            return Err(Error::Invalid(format!(
                "{name} takes ({defined}), and its signature needs ({types})"
            )));
        }
        let object = self.llvm.compile(
            self.isa,
            self.source.clone() + &entry(name, &types),
            Output::VerifiedObject,
        )?;
        let code = code::load(&[link::whole(&object)?])?.remove(0);
        Ok(Arc::new(Kernel { code, threads: self.threads.clone() }))
    }
}

impl LoadedKernel for Kernel {
    fn most_groups(&self) -> [u32; 3] {
        [i32::MAX as u32, 65_535, 65_535]
    }

    fn returns_quickly(&self) -> bool {
        false
    }

    fn dispatch(&self, _: &mut dyn Queue, groups: [u32; 3], arguments: &[Bound]) -> Result<()> {
        let slots = arguments.iter().map(|argument| match *argument {
            Bound::Array { memory, .. } => address_of(memory) as u64,
            Bound::Scalar(bits) => bits,
        });
        let (groups, entry) = (groups.map(u64::from), self.code.entry);
        let table = slots.chain([groups[0], groups[1]]).collect_vec();
        let _denormals = crate::denormals::Denormals::flush();
        // SAFETY: the table fits the entry, and the user has vouched for the kernel.
        self.threads.for_each(groups.iter().product(), &|group, _| unsafe {
            entry(table.as_ptr(), std::ptr::null_mut(), group)
        });
        Ok(())
    }
}
