//! Resolves the target of a request, once for each connection and method.

use std::sync::Arc;

use bytes::Bytes;
use http::{
    Uri,
    uri::{self, Authority, PathAndQuery, Scheme},
};
use raincheck_http2::FieldBlock;

use super::context::ConnectionContext;
use crate::{call::UnaryMethod, types::RunTimeSlot};

/// Few connections alternate between more methods than this.
const MAX_CACHED_ROUTES: usize = 16;

#[derive(Default)]
pub(super) struct Route {
    pub(super) uri: Uri,
    pub(super) run_time_slot: RunTimeSlot,
    pub(super) unary_method: Option<UnaryMethod>,
}

/// The scheme, authority and path of a request, as it was sent.
type Target<'a> = [&'a [u8]; 3];
type OwnedTarget = [Box<[u8]>; 3];

/// The routes of a connection's recent requests. Frequent ones move to the front.
#[derive(Default)]
pub(super) struct RouteCache(Vec<(OwnedTarget, Arc<Route>)>);

impl Route {
    pub(super) fn new(uri: Uri, server: &ConnectionContext) -> Self {
        Self {
            run_time_slot: server.run_times.find_slot(uri.path()),
            unary_method: server.unary_methods.get(uri.path()).map(UnaryMethod::duplicate),
            uri,
        }
    }
}

impl RouteCache {
    /// Returns `None` if `:path` is invalid.
    pub(super) fn find_route(
        &mut self,
        block: FieldBlock<'_>,
        resolve: impl FnOnce(Uri) -> Route,
    ) -> Option<Arc<Route>> {
        let authority = block.authority().map_or(&[][..], |field| field.value);
        self.find_target([block.scheme()?.value, authority, block.path()?.value], resolve)
    }

    /// Returns a route whose URI is only `path`.
    pub(super) fn find_path(
        &mut self,
        path: &str,
        resolve: impl FnOnce(Uri) -> Route,
    ) -> Option<Arc<Route>> {
        self.find_target([b"", b"", path.as_bytes()], resolve)
    }

    fn find_target(
        &mut self,
        target: Target<'_>,
        resolve: impl FnOnce(Uri) -> Route,
    ) -> Option<Arc<Route>> {
        let is_target = |cached: &OwnedTarget| {
            cached.iter().zip(target).rev().all(|(cached, part)| **cached == *part)
        };
        if let Some(index) = self.0.iter().position(|(cached, _)| is_target(cached)) {
            let route = self.0[index].1.clone();
            self.0.swap(index, index.saturating_sub(1));
            return Some(route);
        }
        let route = Arc::new(resolve(parse_uri(target)?));
        self.0.truncate(MAX_CACHED_ROUTES - 1);
        self.0.reserve_exact(1);
        self.0.push((target.map(Box::from), route.clone()));
        Some(route)
    }
}

/// An authority that is no host and port, such as the path of a Unix socket, is left out.
fn parse_uri([scheme, authority, path]: Target<'_>) -> Option<Uri> {
    let mut parts = uri::Parts::default();
    parts.path_and_query =
        Some(PathAndQuery::from_maybe_shared(Bytes::copy_from_slice(path)).ok()?);
    let authority = Authority::try_from(authority).ok();
    (parts.scheme, parts.authority) = Scheme::try_from(scheme).ok().zip(authority).unzip();
    Uri::from_parts(parts).ok()
}

#[cfg(test)]
mod tests {
    use raincheck_http2::{Config, Connection, Event, FieldBuffer, OutgoingField};

    use super::*;

    /// Sends a request for `target` through a pair of connections, and returns the URI of its route.
    fn find_uri(cache: &mut RouteCache, target: [&str; 3]) -> Option<String> {
        let mut client = Connection::new_client(Config::default()).unwrap();
        let mut server = Connection::new_server(Config::default()).unwrap();
        let fields = [":method", ":scheme", ":authority", ":path"]
            .into_iter()
            .zip(["POST"].into_iter().chain(target));
        client
            .open_stream(fields.map(|(name, value)| OutgoingField::indexed(name, value)), true, 0)
            .unwrap();
        let mut input = bytes::Buf::chunk(client.output());
        let mut buffer = FieldBuffer::default();
        loop {
            if let Event::Request { block, .. } =
                server.receive(&mut input, &mut buffer).unwrap().unwrap()
            {
                let route =
                    cache.find_route(buffer.get(block), |uri| Route { uri, ..Route::default() });
                return route.map(|route| route.uri.to_string());
            }
        }
    }

    #[test]
    fn route_cache_follows_every_part_of_the_uri() {
        let mut cache = RouteCache::default();
        let cases = [
            (["http", "a:1", "/s/M"], Some("http://a:1/s/M")),
            (["https", "a:1", "/s/M"], Some("https://a:1/s/M")),
            (["https", "b:1", "/s/M"], Some("https://b:1/s/M")),
            (["https", "b:1", "/s/N"], Some("https://b:1/s/N")),
            (["http", "tmp%2Fa.sock", "/s/N"], Some("/s/N")),
            (["http", "a:1", "/a b"], None),
        ];
        for (target, expected) in cases.repeat(2) {
            assert_eq!(find_uri(&mut cache, target).as_deref(), expected);
        }
    }

    #[test]
    fn route_cache_is_bounded() {
        let mut cache = RouteCache::default();
        for path in (0..100).map(|index| format!("/s/M{index}")) {
            assert_eq!(find_uri(&mut cache, ["http", "a", &path]), Some(format!("http://a{path}")));
        }
        assert_eq!(cache.0.len(), MAX_CACHED_ROUTES);
    }
}
