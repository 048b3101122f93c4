//! The gRPC health service. `tonic-health` fails a `Watch` on an unknown service, which the
//! protocol forbids.

use std::collections::HashMap;

use futures_util::{StreamExt, future::ready, stream::BoxStream};
use tokio::sync::watch;
use tokio_stream::wrappers::WatchStream;
use tonic::{Request, Response, Status};
use tonic_health::pb::{
    HealthCheckRequest, HealthCheckResponse, health_check_response::ServingStatus, health_server,
};

/// Whether each service is serving. The empty name stands for the whole server.
#[derive(Clone, Debug, Default)]
pub(super) struct HealthStatuses {
    pub(super) services: HashMap<String, bool>,
    pub(super) is_draining: bool,
}

impl HealthStatuses {
    pub(super) fn get_status(&self, service: &str) -> ServingStatus {
        match self.services.get(service) {
            None => ServingStatus::ServiceUnknown,
            Some(true) if !self.is_draining && self.services.get("") != Some(&false) => {
                ServingStatus::Serving
            }
            Some(_) => ServingStatus::NotServing,
        }
    }
}

#[derive(Clone)]
pub(crate) struct HealthService(pub(super) watch::Receiver<HealthStatuses>);

impl HealthService {
    /// Whether every service is permanently NOT_SERVING.
    pub(crate) fn is_shutting_down(&self) -> bool {
        self.0.borrow().is_draining
    }

    pub(crate) async fn wait_for_shutdown(mut self) {
        _ = self.0.wait_for(|statuses| statuses.is_draining).await;
    }
}

#[tonic::async_trait]
impl health_server::Health for HealthService {
    async fn check(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<HealthCheckResponse>, Status> {
        match self.0.borrow().get_status(&request.get_ref().service) {
            ServingStatus::ServiceUnknown => {
                Err(Status::not_found("this server has no such service"))
            }
            status => Ok(Response::new(HealthCheckResponse { status: status.into() })),
        }
    }

    type WatchStream = BoxStream<'static, Result<HealthCheckResponse, Status>>;

    async fn watch(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<Self::WatchStream>, Status> {
        let service = request.into_inner().service;
        let mut previous = None;
        let changes = WatchStream::new(self.0.clone()).filter_map(move |statuses| {
            let status = statuses.get_status(&service);
            let is_change = previous.replace(status) != Some(status);
            ready(is_change.then_some(Ok(HealthCheckResponse { status: status.into() })))
        });
        Ok(Response::new(changes.boxed()))
    }
}
