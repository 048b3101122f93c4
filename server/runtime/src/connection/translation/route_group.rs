//! Names the method of a plain HTTP request.
//!
//! Limits, fairness and metrics need a few names before a request is routed, but paths contain ids.
//! So the requests whose paths start with the same segment are one method of the service `http`.

use crate::types::HTTP_SERVICE;

/// Returns the method's path, such as `/http/users` for `/users/7`. The longest of `marked_paths`
/// that covers `path` is a group of its own.
pub(super) fn build_method_path(path: &str, marked_paths: &[String]) -> String {
    let covers_path = |marked: &&String| {
        path.strip_prefix(*marked).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
    };
    let group = match marked_paths.iter().filter(covers_path).max_by_key(|marked| marked.len()) {
        Some(marked) => &marked[1..],
        None => path.split('/').nth(1).unwrap_or_default(),
    };
    ["/", HTTP_SERVICE, "/", group].concat()
}

/// Whether `path` has the conventional form of a gRPC method: `/package.Service/Method`.
pub(super) fn resembles_grpc_path(path: &str) -> bool {
    let is_capitalized = |name: &str| name.starts_with(|first: char| first.is_ascii_uppercase());
    split_grpc_path(path).is_some_and(|(service, method)| {
        service.rsplit_once('.').is_some_and(|(_, name)| is_capitalized(name))
            && is_capitalized(method)
            && !method.contains(['/', '.'])
    })
}

/// Returns the service and the method.
pub(super) fn split_grpc_path(path: &str) -> Option<(&str, &str)> {
    path.strip_prefix('/')?.split_once('/')
}
