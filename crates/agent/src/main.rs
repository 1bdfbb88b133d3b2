use std::process::ExitCode;

fn main() -> ExitCode {
    sandlot_agent::launcher::run()
}
