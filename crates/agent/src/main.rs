use std::process::ExitCode;

use sandlot_agent::{LAUNCHER_NAME, launcher, tool};

fn main() -> ExitCode {
    let mut arguments = std::env::args_os();
    match arguments.next() {
        Some(name) if name == LAUNCHER_NAME => launcher::run(),
        _ => tool::run(&arguments.next().unwrap_or_default()),
    }
}
