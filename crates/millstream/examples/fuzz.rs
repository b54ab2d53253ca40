//! Checks random programs on the device that `MILLSTREAM_DEVICE` names, and prints each failure as
//! a small `.mill` file. The built binary needs nothing from the source tree.

use std::error::Error;
use std::process::ExitCode;

use millstream::graph::{Literal, Program};
use millstream::{Device, default_device};
use millstream_testing::{Case, Profile, fuzz, generate, run_on_device, tolerance_of};

const USAGE: &str = "usage: fuzz FIRST..END [DTYPE,...]   check the programs of these seeds
       fuzz SEED [DTYPE,...]         print one program
       fuzz FILE.mill...             check these files";

fn main() -> ExitCode {
    match run(&std::env::args().skip(1).collect::<Vec<_>>()) {
        Ok(failures) => ExitCode::from(u8::from(failures > 0)),
        Err(error) => {
            eprintln!("{error}\n{USAGE}");
            ExitCode::from(2)
        }
    }
}

/// Returns the number of failures.
fn run(arguments: &[String]) -> Result<usize, Box<dyn Error>> {
    let first = arguments.first().ok_or("nothing to do")?;
    if first.ends_with(".mill") {
        return check_files(&default_device()?, arguments);
    }
    let mut profile = Profile::default();
    if let Some(dtypes) = arguments.get(1) {
        profile.dtypes = dtypes.split(',').map(str::parse).collect::<Result<_, _>>()?;
    }
    let Some((start, end)) = first.split_once("..") else {
        print!("{}", generate(first.parse()?, &profile));
        return Ok(0);
    };
    let device = default_device()?;
    let subject =
        |program: &Program, arguments: &[Literal]| run_on_device(&device, program, arguments);
    // If generated code crashes the process, the last seed shown is the one that did it.
    let seeds = (start.parse()?..end.parse()?).inspect(|seed: &u64| eprint!("seed {seed}\r"));
    let failures = fuzz(seeds, &profile, tolerance_of(&device), subject);
    let failures = failures.inspect(|case| println!("{case}")).count();
    println!("// {failures} failures in seeds {first}");
    Ok(failures)
}

fn check_files(device: &Device, paths: &[String]) -> Result<usize, Box<dyn Error>> {
    let mut failures = 0;
    for path in paths {
        let case: Case = std::fs::read_to_string(path)?.parse()?;
        let subject =
            |program: &Program, arguments: &[Literal]| run_on_device(device, program, arguments);
        if let Err(fault) = case.check(tolerance_of(device), subject) {
            println!("{path}: {fault}");
            failures += 1;
        }
    }
    Ok(failures)
}
