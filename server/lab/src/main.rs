//! `raincheck-lab`.

use std::process::ExitCode;

use raincheck::Mark;
use raincheck_lab::Dispatch;
use raincheck_proto::lab::lab_service_server::SERVICE_NAME;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// A gRPC service whose requests specify their own cost.
#[derive(clap::Args)]
#[command(next_help_heading = "Lab")]
struct LabArgs {
    /// How unary calls reach their handlers
    #[arg(long, value_enum, default_value_t = Dispatch::Direct)]
    dispatch: Dispatch,
    /// Run Echo on the I/O threads even with a fixed number of handlers
    #[arg(long)]
    inline_echo: bool,
}

fn main() -> ExitCode {
    // With huge pages mimalloc takes a megabyte for each handler thread, and the pool grows slowly.
    #[cfg(target_os = "linux")]
    let _ = rustix::thread::disable_transparent_huge_pages(true);
    raincheck_host::run("raincheck-lab", |args: LabArgs, mut server| {
        if args.inline_echo {
            server = server.mark(&format!("{SERVICE_NAME}/Echo"), Mark::Inline);
        }
        Ok(raincheck_lab::add_with_dispatch(server, args.dispatch)?)
    })
}
