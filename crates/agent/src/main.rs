use std::process::ExitCode;

use sandlot_agent::{GUEST_INIT, LAUNCHER_NAME, TRY_FORK, gvisor, launcher, tool};

fn main() -> ExitCode {
    let mut arguments = std::env::args_os();
    match (arguments.next(), arguments.next()) {
        (Some(name), None) if name == LAUNCHER_NAME => launcher::run(),
        (_, Some(argument)) if argument == GUEST_INIT => gvisor::guest::run(),
        (_, Some(argument)) if argument == TRY_FORK => {
            let forked = sandlot_sys::fork();
            ExitCode::from(u8::from(forked.is_err()))
        }
        (_, argument) => tool::run(&argument.unwrap_or_default()),
    }
}
