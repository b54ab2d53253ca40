//! The command, as cargo installs it.

use std::process::ExitCode;

fn main() -> ExitCode {
    millstream_cli::main(std::env::args_os(), None).into()
}
