//! The parts of the Fetch standard's CORS protocol that the server handles itself.

use http::{
    HeaderMap, HeaderValue, Method,
    header::{
        ACCESS_CONTROL_ALLOW_CREDENTIALS, ACCESS_CONTROL_ALLOW_HEADERS,
        ACCESS_CONTROL_ALLOW_METHODS, ACCESS_CONTROL_ALLOW_ORIGIN, ACCESS_CONTROL_EXPOSE_HEADERS,
        ACCESS_CONTROL_MAX_AGE, ACCESS_CONTROL_REQUEST_HEADERS, ACCESS_CONTROL_REQUEST_METHOD,
        AUTHORIZATION, CONTENT_TYPE, ORIGIN, VARY,
    },
    request::Parts,
};

/// Chromium caches a preflight for at most this many seconds. Each call's origin is checked anyway.
const PREFLIGHT_MAX_AGE: HeaderValue = HeaderValue::from_static("7200");

const FORM_CONTENT_TYPES: [&str; 3] =
    ["application/x-www-form-urlencoded", "multipart/form-data", "text/plain"];

pub(super) fn is_preflight(head: &Parts) -> bool {
    head.method == Method::OPTIONS
        && head.headers.contains_key(ORIGIN)
        && head.headers.contains_key(ACCESS_CONTROL_REQUEST_METHOD)
}

/// Whether a page of any origin can send a POST with this content type, without a preflight.
pub(super) fn has_simple_content_type(headers: &HeaderMap) -> bool {
    headers.get(CONTENT_TYPE).is_none_or(|value| {
        let value = value.as_bytes().trim_ascii_start();
        FORM_CONTENT_TYPES.iter().any(|name| {
            value.get(..name.len()).is_some_and(|start| start.eq_ignore_ascii_case(name.as_bytes()))
        })
    })
}

/// Whether a browser sends this request to another origin only if a preflight has allowed it. The
/// user's CORS layer has then accepted the origin, which may read a response that bypasses the layer.
pub(super) fn implies_preflight(head: &Parts) -> bool {
    let authorization = head.headers.get(AUTHORIZATION);
    !matches!(head.method, Method::GET | Method::HEAD | Method::POST | Method::OPTIONS)
        || !has_simple_content_type(&head.headers)
        || authorization.is_some_and(|value| value.as_bytes().starts_with(b"Bearer "))
}

/// Allows a gRPC-Web call with any metadata.
pub(super) fn build_preflight_response(request: &HeaderMap, origin: HeaderValue) -> HeaderMap {
    let mut headers = HeaderMap::new();
    allow_origin(&mut headers, origin);
    headers.insert(ACCESS_CONTROL_ALLOW_METHODS, const { HeaderValue::from_static("POST") });
    headers.insert(ACCESS_CONTROL_MAX_AGE, PREFLIGHT_MAX_AGE);
    for names in request.get_all(ACCESS_CONTROL_REQUEST_HEADERS) {
        headers.append(ACCESS_CONTROL_ALLOW_HEADERS, names.clone());
    }
    headers
}

/// Lets a page of `origin` read the response and all of its `headers`.
pub(super) fn allow_and_expose(headers: &mut HeaderMap, origin: HeaderValue) {
    // A wildcard would not apply to a request with credentials.
    let names = headers.keys().filter(|name| *name != CONTENT_TYPE).map(|name| name.as_str());
    let names = names.collect::<Vec<_>>().join(",");
    if !names.is_empty() {
        let names = HeaderValue::try_from(names).expect("header names are visible ASCII");
        headers.insert(ACCESS_CONTROL_EXPOSE_HEADERS, names);
    }
    allow_origin(headers, origin);
}

fn allow_origin(headers: &mut HeaderMap, origin: HeaderValue) {
    headers.insert(ACCESS_CONTROL_ALLOW_ORIGIN, origin);
    headers.insert(ACCESS_CONTROL_ALLOW_CREDENTIALS, const { HeaderValue::from_static("true") });
    headers.append(VARY, const { HeaderValue::from_static("origin") });
}
