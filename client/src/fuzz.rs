//! Entry points for the fuzzer. A panic indicates a bug.

use http::Response;
use raincheck_wire::refusal::HopId;

use crate::{body::sanitize_trailers, failure::Failure};

/// Classifies the headers of `response`, as an attempt does.
pub fn response(mut response: Response<()>) {
    sanitize_trailers(response.headers_mut());
    if let Some(failure) =
        Failure::from_response(response.status(), response.headers_mut(), HopId::random())
    {
        assert_ne!(failure.status.code(), tonic::Code::Ok);
    }
}
