//! The lab's Echo on ntex-grpc, tuned for one core: one worker and mimalloc.

#[path = "raincheck_lab_v1.rs"]
mod lab;

use std::{convert::Infallible, env, io};

use ntex::{ServiceFactory, SharedCfg, server::Server};
use ntex_grpc::server;

use crate::lab::{EchoRequest, EchoResponse};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[derive(Clone)]
struct Lab;

#[server(crate::lab::LabService)]
impl Lab {
    #[method(Echo)]
    async fn echo(&self, request: EchoRequest) -> EchoResponse {
        EchoResponse { body: request.body }
    }
}

impl ServiceFactory<(), server::ServerRequest> for Lab {
    type Res = server::ServerResponse;
    type Error = server::ServerError;
    type Service = Self;
    type InitError = Infallible;

    async fn create(&self, (): &()) -> Result<Self, Infallible> {
        Ok(Self)
    }
}

#[ntex::main]
async fn main() -> io::Result<()> {
    let address = env::args().skip_while(|argument| argument != "--listen").nth(1);
    let address = address.ok_or_else(|| io::Error::other("--listen HOST:PORT is required"))?;
    Server::builder()
        .workers(1)
        .bind("grpc", address, SharedCfg::new("GRPC"), async |_| server::GrpcServer::new(Lab))?
        .run()
        .await
}
