//! One tonic service, with an interceptor, a layer and compression, served by tonic or by
//! Raincheck.
//!
//! ```sh
//! cargo run -p raincheck-examples --example moved -- 127.0.0.1:50051 raincheck
//! ```

use std::{env, error::Error, time::Duration};

use raincheck_examples::{
    Line,
    greeter_server::{Greeter, GreeterServer},
};
use tonic::{
    Request, Response, Status, codec::CompressionEncoding, service::interceptor::InterceptedService,
};
use tower::timeout::TimeoutLayer;

struct GreeterService;

#[tonic::async_trait]
impl Greeter for GreeterService {
    async fn greet(&self, request: Request<Line>) -> Result<Response<Line>, Status> {
        Ok(Response::new(Line { text: format!("Hello, {}", request.get_ref().text) }))
    }
}

fn require_tenant(request: Request<()>) -> Result<Request<()>, Status> {
    match request.metadata().contains_key("tenant") {
        true => Ok(request),
        false => Err(Status::invalid_argument("missing metadata key: tenant")),
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let [_, address, server] = &env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: moved ADDRESS tonic|raincheck".into());
    };
    let greeter = GreeterServer::new(GreeterService).accept_compressed(CompressionEncoding::Gzip);
    let greeter = InterceptedService::new(greeter, require_tenant);

    // Both builders accept the same method calls.
    macro_rules! serve {
        ($server:ty) => {
            <$server>::builder()
                .http2_keepalive_interval(Some(Duration::from_secs(30)))
                .layer(TimeoutLayer::new(Duration::from_secs(5)))
                .add_service(greeter)
                .serve(address.parse()?)
                .await?
        };
    }
    match server.as_str() {
        "tonic" => serve!(tonic::transport::Server),
        _ => serve!(raincheck::Server),
    }
    Ok(())
}
