//! Plain tonic services, which tonic and Raincheck both serve unchanged for comparison.

mod backend;
mod web;

use std::{
    fs,
    net::SocketAddr,
    path::PathBuf,
    sync::atomic::{AtomicU64, Ordering},
    time::Duration,
};

use clap::Parser;
use raincheck::{ClientCertificates, Tls};
use raincheck_lab::simulate_work;
use raincheck_proto::lab::{
    EchoRequest, EchoResponse, PostponeRequest, PostponeResponse, ReleaseRequest, ReleaseResponse,
    WorkRequest, WorkResponse,
    lab_service_server::{LabService, LabServiceServer},
};
use tonic::{
    Request, Response, Status,
    codec::CompressionEncoding::Gzip,
    transport::{Identity, Server, ServerTlsConfig},
};
use tower::{limit::GlobalConcurrencyLimitLayer, load_shed::LoadShedLayer};

use crate::backend::{Backend, BackendArgs};
pub use crate::{backend::BATCH_OVERHEAD, web::WEB_ORIGIN};

/// Serves the lab's Echo and Work, and gRPC's test service, written as for plain tonic.
#[derive(Parser)]
pub struct Baseline {
    /// The address to listen on.
    #[arg(long)]
    listen: SocketAddr,
    /// Serve TLS with the certificate and the key in this PEM file.
    #[arg(long)]
    tls: Option<PathBuf>,
    /// Run each handler through `spawn_blocking`, as a tonic service that may block must.
    #[arg(long)]
    spawn_blocking: bool,
    /// Refuse calls above this concurrency, with tower's load shedding.
    #[arg(long)]
    shed_above: Option<usize>,
    /// Serve gRPC-Web and HTTP routes, over HTTP/1.1 too.
    #[arg(long, conflicts_with = "shed_above")]
    web: bool,
    /// The builder's `timeout`.
    #[arg(long, value_parser = humantime::parse_duration)]
    timeout: Option<Duration>,
    /// On Raincheck, serve the admin port on this address.
    #[arg(long)]
    admin: Option<SocketAddr>,
    #[command(flatten)]
    backend: BackendArgs,
}

impl Baseline {
    /// Serves until the process is killed.
    pub async fn serve_on_tonic(self) -> anyhow::Result<()> {
        let mut server = Server::builder();
        let lab = self.lab_service(self.backend.start(false)?);
        if let Some(pem) = self.tls.map(fs::read).transpose()? {
            let identity = Identity::from_pem(&pem, &pem);
            server = server.tls_config(ServerTlsConfig::new().identity(identity))?;
        }
        if let Some(timeout) = self.timeout {
            server = server.timeout(timeout);
        }
        Ok(match self.shed_above {
            None if self.web => {
                server
                    .accept_http1(true)
                    .add_routes(web::build_routes(lab))
                    .serve(self.listen)
                    .await
            }
            None => {
                let router = server.add_service(lab).add_service(raincheck_interop::service::new());
                router.serve(self.listen).await
            }
            Some(limit) => {
                let mut server = server
                    .layer(LoadShedLayer::new())
                    .layer(GlobalConcurrencyLimitLayer::new(limit));
                server.add_service(lab).serve(self.listen).await
            }
        }?)
    }

    /// Serves until the process is killed.
    pub async fn serve_on_raincheck(self) -> anyhow::Result<()> {
        let mut server = raincheck::Server::builder();
        if let Some(pem) = &self.tls {
            server = server.tls_config(Tls::from_pem_files(pem, pem, ClientCertificates::Ignored)?);
        }
        if let Some(address) = self.admin {
            server = server.admin(raincheck::listen(address)?);
        }
        let lab = self.lab_service(self.backend.start(true)?);
        if let Some(timeout) = self.timeout {
            server = server.timeout(timeout);
        }
        let server = match self.web {
            true => server.accept_http1(true).add_routes(web::build_routes(lab)),
            false => server.add_service(lab).add_service(raincheck_interop::service::new()),
        };
        Ok(server.serve(self.listen).await?)
    }

    fn lab_service(&self, backend: Backend) -> LabServiceServer<BaselineLab> {
        let lab = BaselineLab {
            spawn_blocking: self.spawn_blocking,
            started_count: AtomicU64::new(0),
            backend,
        };
        LabServiceServer::new(lab).accept_compressed(Gzip).send_compressed(Gzip)
    }
}

struct BaselineLab {
    spawn_blocking: bool,
    started_count: AtomicU64,
    backend: Backend,
}

impl BaselineLab {
    async fn run_handler<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, Status> {
        if self.spawn_blocking {
            tokio::task::spawn_blocking(work)
                .await
                .map_err(|error| Status::internal(error.to_string()))
        } else {
            Ok(work())
        }
    }
}

#[tonic::async_trait]
impl LabService for BaselineLab {
    async fn echo(&self, request: Request<EchoRequest>) -> Result<Response<EchoResponse>, Status> {
        let body = request.into_inner().body;
        self.run_handler(move || EchoResponse { body }).await.map(Response::new)
    }

    async fn work(&self, request: Request<WorkRequest>) -> Result<Response<WorkResponse>, Status> {
        let sequence = self.started_count.fetch_add(1, Ordering::Relaxed);
        if request.get_ref().backend_micros > 0 {
            // Boxed, so that it does not enlarge the future of every other call.
            return Box::pin(self.backend.call(request)).await;
        }
        let work = request.into_inner();
        self.run_handler(move || simulate_work(&work)).await?;
        if work.hold_micros > 0 {
            tokio::time::sleep(Duration::from_micros(work.hold_micros.into())).await;
        }
        Ok(Response::new(WorkResponse { sequence }))
    }

    async fn postpone(
        &self,
        _: Request<PostponeRequest>,
    ) -> Result<Response<PostponeResponse>, Status> {
        Err(Status::unimplemented("tonic has no holds"))
    }

    async fn release(
        &self,
        _: Request<ReleaseRequest>,
    ) -> Result<Response<ReleaseResponse>, Status> {
        Err(Status::unimplemented("tonic has no holds"))
    }
}
