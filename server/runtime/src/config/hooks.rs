//! The user's callbacks that run for each call before admission, and at its end.

use http::request::Parts;
use raincheck_wire::trace::ShouldSample;
use tonic::Status;

use super::call_end::CallEnd;
use crate::types::Caller;

const HEALTH_PREFIX: &str = "/grpc.health.v1.Health/";

type Authenticate = Box<dyn Fn(&mut Parts) -> Result<Caller, Status> + Send + Sync>;
type Identify = Box<dyn Fn(&Parts) -> Option<Caller> + Send + Sync>;
type OnCallEnd = Box<dyn Fn(&CallEnd<'_>) + Send + Sync>;

#[derive(Default)]
pub(crate) struct Hooks {
    pub(crate) authenticate: Option<Authenticate>,
    pub(crate) identify: Option<Identify>,
    pub(crate) sampler: Option<Box<dyn ShouldSample>>,
    pub(crate) on_call_end: Option<OnCallEnd>,
}

impl Hooks {
    pub(crate) fn identifies_callers(&self) -> bool {
        self.authenticate.is_some() || self.identify.is_some()
    }

    pub(crate) fn identify_caller(&self, head: &mut Parts) -> Result<Option<Caller>, Status> {
        let authenticate =
            self.authenticate.as_ref().filter(|_| !head.uri.path().starts_with(HEALTH_PREFIX));
        let principal = authenticate.map(|authenticate| authenticate(head)).transpose()?;
        principal.as_ref().inspect(|principal| _ = head.extensions.insert((*principal).clone()));
        Ok(self.identify.as_ref().and_then(|identify| identify(head)).or(principal))
    }
}
