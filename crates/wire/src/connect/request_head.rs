//! The headers of one attempt, encoded without copying the call's `HeaderMap`.

use http::{HeaderMap, HeaderName, HeaderValue, header::USER_AGENT};
use raincheck_http2::OutgoingField;

use super::stream_error::OpenStreamError;
use crate::fields::{is_connection_specific, to_outgoing_field};

/// A request's path and headers. The connection adds the other pseudo-headers.
#[derive(Clone, Copy)]
pub struct RequestHead<'a> {
    /// `/package.Service/Method`.
    pub path: &'a str,
    /// The call's headers. HPACK indexes them, since most recur in later calls.
    pub headers: &'a HeaderMap,
    /// Headers whose values are specific to the attempt. They replace those of the same name.
    pub attempt_headers: &'a HeaderMap,
    /// Replaces the `user-agent` in `headers`.
    pub user_agent: Option<&'a HeaderValue>,
    /// A small number that is the same only for heads that differ in nothing but `attempt_headers`.
    /// Without those, a connection then reuses their encoding.
    pub cache_index: Option<usize>,
}

impl<'a> RequestHead<'a> {
    /// Passes each regular field to `visit`, in order. Fails at one that HTTP/2 forbids.
    pub(super) fn visit_fields(
        self,
        mut visit: impl FnMut(OutgoingField<'a>),
    ) -> Result<(), OpenStreamError> {
        let mut visit_header = |name: &'a HeaderName, value: &'a HeaderValue, is_repeated| {
            if is_connection_specific(name, value) {
                return Err(OpenStreamError::InvalidHeader(name.clone()));
            }
            visit(to_outgoing_field(name, value, is_repeated));
            Ok(())
        };
        for (name, value) in self.headers {
            let is_replaced = (self.user_agent.is_some() && name == USER_AGENT)
                || self.attempt_headers.contains_key(name);
            if !is_replaced {
                visit_header(name, value, true)?;
            }
        }
        for (name, value) in self.attempt_headers {
            visit_header(name, value, false)?;
        }
        if let Some(user_agent) = self.user_agent {
            visit(OutgoingField::indexed("user-agent", user_agent));
        }
        Ok(())
    }
}
