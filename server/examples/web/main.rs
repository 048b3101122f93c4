//! axum routes, a gRPC stream, gRPC-Web and tower-http layers on one TLS port, served by tonic or by
//! Raincheck. `server.pem` holds a certificate and its key.
//!
//! ```sh
//! cargo run -p raincheck-examples --example web -- 127.0.0.1:50051 raincheck server.pem
//! ```

use std::{env, error::Error, fs};

use axum::{
    extract::Path,
    http::{HeaderName, HeaderValue, header},
    routing::get,
};
use raincheck_examples::{
    Line,
    splitter_server::{Splitter, SplitterServer},
};
use tonic::{
    Request, Response, Status,
    codegen::BoxStream,
    service::{LayerExt, Routes},
};
use tonic_web::GrpcWebLayer;
use tower_http::{
    cors::{AllowHeaders, CorsLayer},
    set_header::SetResponseHeaderLayer,
    trace::TraceLayer,
};

struct SplitterService;

#[tonic::async_trait]
impl Splitter for SplitterService {
    type SplitStream = BoxStream<Line>;

    async fn split(&self, request: Request<Line>) -> Result<Response<BoxStream<Line>>, Status> {
        let words = request.get_ref().text.split_whitespace();
        let lines: Vec<_> = words.map(|word| Ok(Line { text: word.into() })).collect();
        Ok(Response::new(Box::pin(tokio_stream::iter(lines))))
    }
}

async fn greet(Path(name): Path<String>) -> String {
    format!("Hello, {name}\n")
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let [_, address, server, pem_path] = &env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: web ADDRESS tonic|raincheck PEM_FILE".into());
    };
    tracing_subscriber::fmt::init();
    let pem = fs::read(pem_path).map_err(|error| format!("cannot read {pem_path}: {error}"))?;
    let splitter = GrpcWebLayer::new().named_layer(SplitterServer::new(SplitterService));
    let routes = Routes::new(splitter).into_axum_router().route("/greetings/{name}", get(greet));
    let cors = CorsLayer::new()
        .allow_origin([HeaderValue::from_static("https://app.example.com")])
        .allow_headers(AllowHeaders::mirror_request())
        .expose_headers(["grpc-status", "grpc-message"].map(HeaderName::from_static));
    let no_store = HeaderValue::from_static("no-store");

    // Only the imports differ.
    macro_rules! serve {
        ($($module:ident)::+) => {{
            use $($module)::+::{Identity, Server, ServerTlsConfig};

            Server::builder()
                .tls_config(ServerTlsConfig::new().identity(Identity::from_pem(&pem, &pem)))?
                .accept_http1(true)
                .layer(TraceLayer::new_for_http())
                .layer(cors)
                .layer(SetResponseHeaderLayer::if_not_present(header::CACHE_CONTROL, no_store))
                .add_routes(routes.into())
                .serve(address.parse()?)
                .await?
        }};
    }
    match server.as_str() {
        "tonic" => serve!(tonic::transport),
        _ => serve!(raincheck),
    }
    Ok(())
}
