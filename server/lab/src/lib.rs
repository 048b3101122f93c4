//! A gRPC service whose requests specify their own cost, for demonstrations, benchmarks and tests
//! of the runtime.

mod release_timer;

use std::{
    collections::{HashMap, VecDeque},
    io,
    sync::atomic::{AtomicU64, Ordering},
    thread,
    time::Duration,
};

use parking_lot::Mutex;
use raincheck::{Hold, RequestExt, Server};
use raincheck_proto::lab::{
    EchoRequest, EchoResponse, Ending, PostponeRequest, PostponeResponse, ReleaseRequest,
    ReleaseResponse, WorkRequest, WorkResponse,
};
use rustix::time::{ClockId, clock_gettime};
use tonic::{Request, Response, Status, codec::CompressionEncoding};

use crate::{
    generated::lab_service_server::{LabService, LabServiceServer},
    release_timer::ReleaseTimer,
};

#[allow(unreachable_pub)]
mod generated {
    tonic::include_proto!("raincheck.lab.v1");
}

const MAX_HOLDS: u32 = 1000;

/// How unary calls reach their handlers.
#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Dispatch {
    /// Through tonic's generated tower service, as for any tonic service
    Tower,
    /// Decode, call the handler and encode
    Direct,
}

/// Adds the lab service to `server`, with reflection and compression.
pub fn add_to<L>(server: Server<L>) -> io::Result<Server<L>> {
    add_with_dispatch(server, Dispatch::Direct)
}

/// Like [`add_to`], with a choice of the dispatch path.
pub fn add_with_dispatch<L>(server: Server<L>, dispatch: Dispatch) -> io::Result<Server<L>> {
    let lab = Lab {
        started_count: AtomicU64::new(0),
        named_holds: Mutex::default(),
        release_timer: ReleaseTimer::start()?,
    };
    let service = LabServiceServer::new(lab)
        .accept_compressed(CompressionEncoding::Gzip)
        .accept_compressed(CompressionEncoding::Zstd);
    Ok(match dispatch {
        Dispatch::Tower => {
            server.add_service(service).reflection(raincheck_proto::lab::FILE_DESCRIPTOR_SET)
        }
        Dispatch::Direct => server.add_generated_service(service),
    })
}

/// Consumes `work.cpu_micros` of CPU time, then blocks the thread for `work.block_micros`.
pub fn simulate_work(work: &WorkRequest) {
    if work.cpu_micros > 0 {
        let cpu_time =
            || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
        let end = cpu_time() + micros(work.cpu_micros);
        while cpu_time() < end {}
    }
    if work.block_micros > 0 {
        thread::sleep(micros(work.block_micros));
    }
}

fn micros(count: u32) -> Duration {
    Duration::from_micros(count.into())
}

struct Lab {
    started_count: AtomicU64,
    /// Holds from `Postpone` calls, by the name that `Release` looks up, oldest first.
    named_holds: Mutex<HashMap<String, VecDeque<Hold>>>,
    release_timer: ReleaseTimer,
}

impl Lab {
    fn next_sequence(&self) -> u64 {
        self.started_count.fetch_add(1, Ordering::Relaxed)
    }

    fn take_named_hold(&self, name: &str) -> Option<Hold> {
        let mut named_holds = self.named_holds.lock();
        let holds = named_holds.get_mut(name)?;
        let hold = holds.pop_front();
        if holds.is_empty() {
            named_holds.remove(name);
        }
        hold
    }
}

#[tonic::async_trait]
impl LabService for Lab {
    async fn echo(&self, request: Request<EchoRequest>) -> Result<Response<EchoResponse>, Status> {
        Ok(Response::new(EchoResponse { body: request.into_inner().body }))
    }

    async fn work(&self, request: Request<WorkRequest>) -> Result<Response<WorkResponse>, Status> {
        let sequence = self.next_sequence();
        let work = request.get_ref();
        simulate_work(work);
        if work.hold_micros > 0 || work.backend_micros > 0 {
            self.release_timer.release_after(
                request.postpone()?.named(if work.backend_micros > 0 {
                    "back end"
                } else {
                    "timer"
                }),
                micros(work.hold_micros),
                micros(work.backend_micros),
            );
        }
        Ok(Response::new(WorkResponse { sequence }))
    }

    async fn postpone(
        &self,
        request: Request<PostponeRequest>,
    ) -> Result<Response<PostponeResponse>, Status> {
        let sequence = self.next_sequence();
        let call = request.call()?;
        let PostponeRequest { name, holds } = request.into_inner();
        if holds > MAX_HOLDS {
            return Err(Status::invalid_argument(format!(
                "holds must be at most {MAX_HOLDS}, got {holds}"
            )));
        }
        if holds > 0 {
            let first = call.postpone()?.named("filed");
            let forks: Vec<_> = (1..holds).map(|_| first.fork().named("filed")).collect();
            self.named_holds
                .lock()
                .entry(name)
                .or_default()
                .extend([first].into_iter().chain(forks));
        }
        Ok(Response::new(PostponeResponse { sequence }))
    }

    async fn release(
        &self,
        request: Request<ReleaseRequest>,
    ) -> Result<Response<ReleaseResponse>, Status> {
        let ReleaseRequest { name, ending } = request.into_inner();
        let ending = Ending::try_from(ending)
            .map_err(|_| Status::invalid_argument(format!("unknown ending {ending}")))?;
        let hold = self
            .take_named_hold(&name)
            .ok_or_else(|| Status::not_found(format!("no hold has the name {name:?}")))?;
        match ending {
            Ending::Unspecified => hold.release(),
            Ending::Fail => hold.fail(Status::aborted("the hold was failed by Release")),
            Ending::Drop => drop(hold),
        }
        Ok(Response::new(ReleaseResponse {}))
    }
}
