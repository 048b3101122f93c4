//! A load tester for any gRPC service.

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    raincheck_loadtest::cli::main(std::env::args_os())
}
