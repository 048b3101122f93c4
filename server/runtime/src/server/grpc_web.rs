//! The builder method for gRPC-Web, and the settings that follow from a server's services.

use super::builder::{Server, ServerConfig};
use crate::{
    config::{AllowedOrigins, HttpConfig},
    error::Error,
    types::HTTP_SERVICE,
};

impl<L> Server<L> {
    /// Lets the pages of `origins`, such as `https://app.example.com`, call every service with
    /// gRPC-Web. It also turns on [`accept_http1`](Self::accept_http1).
    ///
    /// The server responds to CORS preflights itself, and fails a call from any other origin with
    /// PERMISSION_DENIED, even a call from a page of its own. This replaces `tonic-web` and a CORS
    /// layer, which also work, and keeps [direct dispatch](Self::add_generated_service).
    pub fn grpc_web(mut self, origins: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.config.web_origins.get_or_insert_default().extend(origins.into_iter().map(Into::into));
        self.accept_http1(true)
    }
}

impl ServerConfig {
    pub(super) fn build_http_config(&self) -> Result<HttpConfig, Error> {
        let web_origins = self.web_origins.as_deref().map(AllowedOrigins::parse).transpose();
        let has_routes = self.has_layers || self.services.unnamed.is_some();
        let marked_paths = self.list_selectors().filter_map(|selector| {
            selector.name().strip_prefix(HTTP_SERVICE).filter(|path| path.starts_with('/'))
        });
        Ok(HttpConfig {
            web_origins: web_origins.map_err(Error::InvalidSetting)?,
            has_tower_services: has_routes || self.has_tower_services,
            has_routes,
            service_names: self.services.names().collect(),
            marked_paths: marked_paths.map(Into::into).collect(),
        })
    }
}
