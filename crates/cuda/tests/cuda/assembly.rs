//! NVIDIA's assembler accepts what is emitted, for each generation. `PTXAS` names it, and
//! `make test` sets that on Linux.

use std::process::Command;

use itertools::Itertools;
use millstream_cuda::ptx::{self, Architecture};
use millstream_graph::Program;
use millstream_kernel::Kernel;
use millstream_testing::{Profile, generate};

use crate::{compile, parse, programs};

const ARCHITECTURES: [u32; 6] = [75, 80, 86, 90, 100, 120];

fn assemble(programs: &[Program], architecture: u32) {
    let kernels = programs.iter().flat_map(|program| compile(program, architecture, 132).kernels);
    assemble_kernels(kernels, architecture);
}

pub fn assemble_kernels(kernels: impl Iterator<Item = Kernel>, architecture: u32) {
    let Some(assembler) = std::env::var_os("PTXAS") else {
        return eprintln!("PTXAS is not set, so nothing was assembled");
    };
    let named = kernels.unique().enumerate().map(|(i, it)| (format!("k{i}"), it)).collect_vec();
    let named = named.iter().map(|(name, kernel)| (name.as_str(), kernel));
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("all.ptx"), ptx::module(Architecture(architecture), named))
        .unwrap();
    let extras = if architecture == 90 { "a" } else { "" };
    let arguments = [&format!("-arch=sm_{architecture}{extras}"), "-O1", "all.ptx"];
    let output = Command::new(assembler).args(arguments).current_dir(&folder).output();
    let output = output.expect("PTXAS names a program");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
fn random_programs_assemble() {
    for (architecture, first) in ARCHITECTURES.into_iter().zip((0..).step_by(100)) {
        let seeds = first..first + 8;
        let programs = seeds.map(|seed| {
            generate(seed, &Profile { composites: false, ..Profile::default() }).program
        });
        assemble(&programs.collect_vec(), architecture);
    }
}

#[test]
fn no_remainder_is_signed() {
    let program = parse(
        "%a = parameter i64[9]  %b = parameter i64[9]  %c = parameter i16[9]  %d = parameter i16[9]
         %0 = remainder(%a, %b)  %1 = remainder(%c, %d)  return(%0, %1)",
    );
    let kernels = compile(&program, 90, 132).kernels;
    let text = ptx::module(Architecture(90), kernels.iter().map(|kernel| ("k", kernel)));
    assert!(text.contains("div.s64") && text.contains("div.s32") && !text.contains("rem.s"));
}

#[test]
fn tensor_core_kernels_assemble() {
    let bodies = [
        programs::product("bf16", [4096, 1024, 512], [1, 0]),
        programs::product("f32", [64, 512, 512], [0, 1]),
        programs::attention("f16", [256, 256, 32]),
        programs::activation("bf16"),
        programs::activation("f16"),
        programs::recurrence("f32", [40, 60]),
    ];
    let programs = bodies.map(|body| parse(&body));
    ARCHITECTURES.into_iter().for_each(|architecture| assemble(&programs, architecture));
}

#[test]
fn small_matrices_and_long_scatters_assemble() {
    let program = parse(
        "%m = parameter f32[40,12,12]  %wide = parameter f64[3,20,20]
         %places = parameter i32[600000]  %x = parameter f32[600000]  %table = parameter f32[90000]
         %a, %a.1, %a.2 = lu(%m)  %b = cholesky(%wide) lower=true
         %c = triangular_solve(%m, %m) left=true lower=false  %d, %d.1 = eigh(%wide) lower=true
         %e = scatter(%table, %places, %x)
           axes={ window=[] collapsed=[0] index_map=[0] index_vector=1 } combiner=add:f32
         return(%a, %b, %c, %d, %e)",
    );
    [75, 90, 120].into_iter().for_each(|it| assemble(std::slice::from_ref(&program), it));
}
