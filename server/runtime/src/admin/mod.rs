//! The admin port: read-only pages over plain HTTP.
//!
//! It formats data that `control` has copied, and takes none of the server's locks itself.

mod calls;
mod prometheus;
mod status;
#[cfg(test)]
mod tests;

use std::{collections::VecDeque, sync::Arc};

use axum::{
    Router,
    extract::State,
    http::{HeaderValue, StatusCode, header},
    middleware::map_response,
    response::{Html, IntoResponse, Response},
    routing::get,
    serve::Listener,
};
use hyper::server::conn::http1;
use hyper_util::{rt::TokioIo, service::TowerToHyperService};
use tokio::{
    net::TcpListener,
    task::{AbortHandle, JoinSet},
};

use crate::{
    config::reserved_file_descriptors,
    control::{OldestCalls, ServerSnapshot, ServerState, collect_metric_families, sample_depths},
    telemetry::MetricsConsumer,
};

const JSON_CONTENT_TYPE: &str = "application/json";

/// At the limit, a new connection evicts the oldest, so that idle connections can neither exhaust
/// the file descriptors nor block a probe.
const MAX_CONNECTIONS: usize = 64;

/// With a low limit on open files, the limit is the reserved file descriptors divided by this.
const RESERVE_DIVISOR: usize = 8;

/// Dropping the result closes the port.
pub(crate) fn spawn(listener: TcpListener, server: Arc<ServerState>) -> JoinSet<()> {
    let serve_asset =
        |content_type, text: &'static str| get(([(header::CONTENT_TYPE, content_type)], text));
    let serve_report = |content_type, render| {
        get(move |State(server)| handle_report(server, content_type, render))
    };
    let pages = Router::new()
        .route("/", get(Html(include_str!("page.html"))))
        .route("/page.css", serve_asset("text/css", include_str!("page.css")))
        .route("/page.js", serve_asset("text/javascript; charset=utf-8", include_str!("page.js")))
        .route(
            "/status.json",
            serve_report(JSON_CONTENT_TYPE, render_status as fn(&ServerState) -> String),
        )
        .route("/calls", serve_report(JSON_CONTENT_TYPE, render_calls))
        .route("/metrics", serve_report(prometheus::CONTENT_TYPE, render_metrics))
        .route("/healthz", get("ok\n"))
        .route("/readyz", get(handle_readiness))
        .layer(map_response(add_security_headers))
        .with_state(server.clone());
    let mut tasks = JoinSet::new();
    tasks.spawn(serve(listener, pages));
    tasks.spawn(sample_depths(server));
    tasks
}

async fn serve(mut listener: TcpListener, pages: Router) {
    let mut connections = JoinSet::new();
    let mut connections_by_age = VecDeque::<AbortHandle>::new();
    let max_connections = (reserved_file_descriptors() / RESERVE_DIVISOR).clamp(2, MAX_CONNECTIONS);
    loop {
        let (socket, _) = Listener::accept(&mut listener).await;
        while connections.try_join_next().is_some() {}
        connections_by_age.retain(|connection| !connection.is_finished());
        if connections_by_age.len() >= max_connections {
            connections_by_age.pop_front().inspect(AbortHandle::abort);
            // An aborted task keeps its socket until it is next scheduled.
            connections.join_next().await;
        }
        let pages = TowerToHyperService::new(pages.clone());
        let connection = http1::Builder::new().serve_connection(TokioIo::new(socket), pages);
        connections_by_age.push_back(connections.spawn(connection));
    }
}

/// Renders on a blocking thread, since visiting every call in flight can take milliseconds and
/// would delay probes and the user's tasks.
async fn handle_report(
    server: Arc<ServerState>,
    content_type: &'static str,
    render: fn(&ServerState) -> String,
) -> Response {
    match tokio::task::spawn_blocking(move || render(&server)).await {
        Ok(text) => ([(header::CONTENT_TYPE, content_type)], text).into_response(),
        Err(_) => StatusCode::INTERNAL_SERVER_ERROR.into_response(),
    }
}

fn render_status(server: &ServerState) -> String {
    format!("{}\n", status::format_status(&ServerSnapshot::capture(server)))
}

fn render_calls(server: &ServerState) -> String {
    format!("{:#}\n", calls::format_calls(&OldestCalls::capture(server)))
}

fn render_metrics(server: &ServerState) -> String {
    prometheus::format_families(&collect_metric_families(server, MetricsConsumer::Prometheus))
}

async fn handle_readiness(State(server): State<Arc<ServerState>>) -> (StatusCode, &'static str) {
    match server.is_serving() {
        true => (StatusCode::OK, "ready\n"),
        false => (StatusCode::SERVICE_UNAVAILABLE, "not ready\n"),
    }
}

/// The pages show names that clients chose, so the browser may load and run only this origin's
/// files.
async fn add_security_headers(mut response: Response) -> Response {
    response.headers_mut().extend([
        (
            header::CONTENT_SECURITY_POLICY,
            HeaderValue::from_static("default-src 'self'; img-src data:; frame-ancestors 'none'"),
        ),
        (header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff")),
        (header::CACHE_CONTROL, HeaderValue::from_static("no-store")),
    ]);
    response
}
