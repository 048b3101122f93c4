//! How the rest of the server knows plain HTTP requests.

/// Each group of routes is a method of this service.
pub(crate) const HTTP_SERVICE: &str = "http";

/// The method of every CORS preflight.
pub(crate) const PREFLIGHT_PATH: &str = "/http/OPTIONS";

/// The extension of a preflight that `authenticate` has rejected. It must reach no route.
#[derive(Clone)]
pub(crate) struct UnauthenticatedPreflight;
