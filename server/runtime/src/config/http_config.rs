//! Settings for the requests that are not native gRPC.

use super::origins::AllowedOrigins;

#[derive(Default)]
pub(crate) struct HttpConfig {
    /// Set if the server itself handles CORS for gRPC-Web.
    pub(crate) web_origins: Option<AllowedOrigins>,
    /// The server has a tower service or layer, which may contain `tonic-web` and a CORS layer.
    pub(crate) has_tower_services: bool,
    /// The server has routes or layers, which may respond to plain HTTP.
    pub(crate) has_routes: bool,
    pub(crate) service_names: Vec<&'static str>,
    /// The paths of the marked route groups, such as `/api/events`.
    pub(crate) marked_paths: Vec<String>,
}
