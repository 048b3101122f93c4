//! Decides what a request is if it is not native gRPC, and prepares it for the user's services.

use http::{
    HeaderValue, Method, StatusCode, Uri, Version,
    header::{ACCEPT, CONTENT_LENGTH, CONTENT_TYPE, ORIGIN},
    request::Parts,
};
use tonic::{Status, metadata::GRPC_CONTENT_TYPE};

use super::{
    cors,
    response::{ResponseFormat, ResponseTranslator},
    route_group::{build_method_path, resembles_grpc_path, split_grpc_path},
};
use crate::{config::HttpConfig, types::PREFLIGHT_PATH};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum BodyFormat {
    /// Length-prefixed gRPC messages.
    Messages,
    /// The same in base64.
    Base64,
    Opaque,
}

pub(crate) struct Translation {
    pub(crate) body_format: BodyFormat,
    /// Replaces the request's path in admission and metrics.
    pub(crate) method_path: Option<String>,
    /// Set for a CORS preflight: the URI with which it is dispatched if it is not authenticated.
    ///
    /// A browser sends a preflight without credentials. That URI reaches CORS layers, but no route.
    pub(crate) unauthenticated_uri: Option<Uri>,
    /// Moves to the call's response writer.
    pub(crate) response: Option<Box<ResponseTranslator>>,
}

/// The response to a request that is not served.
pub(crate) struct Rejection(pub(crate) StatusCode, pub(crate) Status);

impl Rejection {
    pub(crate) fn invalid(status: StatusCode, message: &str) -> Self {
        Self(status, Status::invalid_argument(message))
    }
}

pub(crate) fn translate_request(
    head: &mut Parts,
    has_body: bool,
    config: &HttpConfig,
) -> Result<Translation, Rejection> {
    let path = head.uri.path();
    let is_service_path =
        split_grpc_path(path).is_some_and(|(service, _)| config.service_names.contains(&service));
    let content_type = head.headers.get(CONTENT_TYPE).map_or(&[][..], HeaderValue::as_bytes);
    if content_type.starts_with(b"application/grpc") {
        return translate_grpc_web(head, config);
    }
    if !has_body && cors::is_preflight(head) {
        let is_grpc_path = is_service_path || resembles_grpc_path(path);
        if config.web_origins.is_some() && (is_grpc_path || !config.has_routes) {
            return accept_preflight(head, config);
        } else if config.has_tower_services {
            return Ok(forward_preflight(head, is_grpc_path));
        }
    }
    // tonic's services ignore the content type, so any page could call one with a form.
    let is_form_for_grpc = head.method == Method::POST
        && resembles_grpc_path(path)
        && cors::has_simple_content_type(&head.headers);
    if !config.has_routes || is_service_path || is_form_for_grpc {
        let message = "the content-type must be application/grpc";
        return Err(Rejection::invalid(StatusCode::UNSUPPORTED_MEDIA_TYPE, message));
    }
    if resembles_grpc_path(path) {
        check_origin(head, config)?;
    }
    let origin = head.headers.get(ORIGIN).filter(|_| cors::implies_preflight(head)).cloned();
    let format =
        if head.method == Method::HEAD { ResponseFormat::Head } else { ResponseFormat::Http };
    Ok(Translation {
        body_format: BodyFormat::Opaque,
        method_path: Some(build_method_path(path, &config.marked_paths)),
        unauthenticated_uri: None,
        response: Some(Box::new(ResponseTranslator::new(format, origin, head.version))),
    })
}

fn translate_grpc_web(head: &mut Parts, config: &HttpConfig) -> Result<Translation, Rejection> {
    let reject = |status, message| Err(Rejection::invalid(status, message));
    if head.method != Method::POST {
        return reject(StatusCode::METHOD_NOT_ALLOWED, "the HTTP method must be POST");
    }
    let Some(body_format) = head.headers.get(CONTENT_TYPE).and_then(parse_web_format) else {
        return reject(StatusCode::HTTP_VERSION_NOT_SUPPORTED, "application/grpc needs HTTP/2");
    };
    if config.web_origins.is_none() && !config.has_tower_services {
        return reject(StatusCode::UNSUPPORTED_MEDIA_TYPE, "this server has not enabled gRPC-Web");
    }
    let origin = check_origin(head, config)?;
    let accepted_format = head.headers.get(ACCEPT).and_then(parse_web_format);
    let format = ResponseFormat::GrpcWeb {
        is_base64: accepted_format.unwrap_or(body_format) == BodyFormat::Base64,
        has_cors_layer: config.web_origins.is_none(),
    };
    let response = Some(Box::new(ResponseTranslator::new(format, origin, head.version)));
    head.version = Version::HTTP_2;
    head.headers.insert(CONTENT_TYPE, GRPC_CONTENT_TYPE);
    head.headers.remove(CONTENT_LENGTH);
    Ok(Translation { body_format, method_path: None, unauthenticated_uri: None, response })
}

fn parse_web_format(media_type: &HeaderValue) -> Option<BodyFormat> {
    let suffix = media_type.as_bytes().strip_prefix(b"application/grpc-web")?;
    Some(if suffix.starts_with(b"-text") { BodyFormat::Base64 } else { BodyFormat::Messages })
}

/// A browser sends `Origin` with every POST, even to the page's own origin. So this also rejects a
/// page whose host name was rebound to this server, which needs no preflight.
pub(crate) fn check_origin(
    head: &Parts,
    config: &HttpConfig,
) -> Result<Option<HeaderValue>, Rejection> {
    match (head.headers.get(ORIGIN), &config.web_origins) {
        (Some(origin), Some(allowed)) if !allowed.contains(origin) => Err(Rejection(
            StatusCode::FORBIDDEN,
            Status::permission_denied(format!("the origin {origin:?} may not call this server")),
        )),
        (origin, _) => Ok(origin.cloned()),
    }
}

fn accept_preflight(head: &Parts, config: &HttpConfig) -> Result<Translation, Rejection> {
    let origin = check_origin(head, config)?.expect("a preflight has an origin");
    let headers = cors::build_preflight_response(&head.headers, origin);
    Ok(build_preflight(head, ResponseFormat::AcceptedPreflight(Box::new(headers)), None))
}

fn forward_preflight(head: &mut Parts, is_grpc_path: bool) -> Translation {
    // tonic's services also ignore the HTTP method, so the path must name none of their methods.
    let service = split_grpc_path(head.uri.path()).filter(|_| is_grpc_path);
    let service_uri = service.and_then(|(service, _)| format!("/{service}/-").parse::<Uri>().ok());
    if let Some(uri) = &service_uri {
        head.uri = uri.clone();
    }
    let uri = service_uri.unwrap_or_else(|| Uri::from_static("*"));
    build_preflight(head, ResponseFormat::ForwardedPreflight, Some(uri))
}

fn build_preflight(
    head: &Parts,
    format: ResponseFormat,
    unauthenticated_uri: Option<Uri>,
) -> Translation {
    Translation {
        body_format: BodyFormat::Opaque,
        method_path: Some(PREFLIGHT_PATH.into()),
        unauthenticated_uri,
        response: Some(Box::new(ResponseTranslator::new(format, None, head.version))),
    }
}
