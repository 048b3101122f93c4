//! What a baseline's Work waits for: a simulated device that serves batches, or another server.

use std::{thread, time::Duration};

use raincheck::{Batcher, Promise};
use raincheck_proto::lab::{WorkRequest, WorkResponse, lab_service_client::LabServiceClient};
use tokio::sync::{mpsc, oneshot};
use tonic::{Request, Response, Status, transport::Endpoint};

/// The time that the device spends on any batch, beyond the `backend_micros` of its calls.
pub const BATCH_OVERHEAD: Duration = Duration::from_millis(4);

/// Selects where Work calls with `backend_micros` go.
#[derive(clap::Args)]
pub(crate) struct BackendArgs {
    /// Forward them to this server, through the channel of this server's own library.
    #[arg(long, value_name = "HOST:PORT", conflicts_with = "batch_items")]
    forward: Option<String>,
    /// Run them on the device in batches of up to this size, through a hand-written channel.
    #[arg(long)]
    batch_items: Option<usize>,
    /// Use Raincheck's `Batcher` instead of that channel.
    #[arg(long, requires = "batch_items")]
    batcher: bool,
    /// Refuse calls once that channel has this many. By default they wait for it.
    #[arg(long, requires = "batch_items", conflicts_with = "batcher")]
    max_queued: Option<usize>,
}

type Job = (WorkRequest, oneshot::Sender<WorkResponse>);

pub(crate) enum Backend {
    None,
    Batcher(Batcher<WorkRequest, Promise<WorkResponse>>),
    Channel { sender: mpsc::Sender<Job>, refuses_when_full: bool },
    RaincheckClient(LabServiceClient<raincheck_client::Channel>),
    TonicClient(LabServiceClient<tonic::transport::Channel>),
}

impl BackendArgs {
    pub(crate) fn start(&self, is_raincheck: bool) -> anyhow::Result<Backend> {
        Ok(match (&self.forward, self.batch_items) {
            (Some(address), _) if is_raincheck => Backend::RaincheckClient(LabServiceClient::new(
                raincheck_client::Channel::new(address)?,
            )),
            (Some(address), _) => {
                let channel = Endpoint::try_from(format!("http://{address}"))?.connect_lazy();
                Backend::TonicClient(LabServiceClient::new(channel))
            }
            (None, Some(max_items)) if self.batcher => Backend::Batcher(
                Batcher::builder("device").max_items(max_items).start_blocking(|requests| {
                    run_device(&requests);
                    Ok(vec![Ok(WorkResponse::default()); requests.len()])
                })?,
            ),
            (None, Some(max_items)) => {
                let (sender, receiver) = mpsc::channel(self.max_queued.unwrap_or(1024));
                thread::spawn(move || run_batches(receiver, max_items));
                Backend::Channel { sender, refuses_when_full: self.max_queued.is_some() }
            }
            (None, None) => Backend::None,
        })
    }
}

impl Backend {
    pub(crate) async fn call(
        &self,
        request: Request<WorkRequest>,
    ) -> Result<Response<WorkResponse>, Status> {
        let work = *request.get_ref();
        match self {
            Self::None => Err(Status::unimplemented("pass --forward or --batch-items")),
            Self::Batcher(batcher) => batcher.call(request).await,
            Self::Channel { sender, refuses_when_full } => {
                let permit = match refuses_when_full {
                    true => sender.try_reserve().ok(),
                    false => sender.reserve().await.ok(),
                };
                let (response_sender, response) = oneshot::channel();
                permit.ok_or_else(|| Status::unavailable("full"))?.send((work, response_sender));
                response.await.map(Response::new).map_err(|_| Status::internal("the worker exited"))
            }
            Self::RaincheckClient(client) => forward_result(client.clone().work(work).await),
            Self::TonicClient(client) => forward_result(client.clone().work(work).await),
        }
    }
}

/// Drops the next server's response headers, as a service that builds its own response does.
fn forward_result(
    result: Result<Response<WorkResponse>, Status>,
) -> Result<Response<WorkResponse>, Status> {
    result.map(|response| Response::new(response.into_inner()))
}

/// Like a `Batcher`, it skips calls that were cancelled.
fn run_batches(mut receiver: mpsc::Receiver<Job>, max_items: usize) {
    while let Some(first) = receiver.blocking_recv() {
        let jobs = std::iter::once(first).chain(std::iter::from_fn(|| receiver.try_recv().ok()));
        let (requests, senders): (Vec<_>, Vec<_>) =
            jobs.filter(|(_, sender)| !sender.is_closed()).take(max_items).unzip();
        if !requests.is_empty() {
            run_device(&requests);
        }
        senders.into_iter().for_each(|sender| _ = sender.send(WorkResponse::default()));
    }
}

fn run_device(requests: &[WorkRequest]) {
    let micros = requests.iter().map(|request| u64::from(request.backend_micros)).sum();
    thread::sleep(BATCH_OVERHEAD + Duration::from_micros(micros));
}
