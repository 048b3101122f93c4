//! The lab's service behind `tonic-web` and CORS, beside axum routes that do the same work.

use axum::{extract::Path, routing::post};
use bytes::Bytes;
use http::HeaderValue;
use raincheck_lab::simulate_work;
use raincheck_proto::lab::{
    WorkRequest,
    lab_service_server::{LabService, LabServiceServer},
};
use tonic::service::{LayerExt, Routes};
use tonic_web::GrpcWebLayer;
use tower::ServiceBuilder;
use tower_http::cors::CorsLayer;

/// The origin that may use gRPC-Web.
pub const WEB_ORIGIN: &str = "https://app.example.com";

pub(crate) fn build_routes(lab: LabServiceServer<impl LabService>) -> Routes {
    let cors = CorsLayer::new().allow_origin([HeaderValue::from_static(WEB_ORIGIN)]);
    let layers = ServiceBuilder::new().layer(cors).layer(GrpcWebLayer::new()).into_inner();
    let work = async |Path(cpu_micros)| {
        simulate_work(&WorkRequest { cpu_micros, ..WorkRequest::default() });
    };
    let router = Routes::new(layers.named_layer(lab))
        .into_axum_router()
        .route("/echo", post(async |body: Bytes| body))
        .route("/work/{cpu_micros}", post(work));
    Routes::from(router).prepare()
}
