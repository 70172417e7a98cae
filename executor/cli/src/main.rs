//! The `oarlock` command.

fn main() -> std::process::ExitCode {
    oarlock_cli::main(std::env::args_os()).into()
}
