//! Makes closed-loop calls through a Rust client, and prints calls per second and this process's
//! CPU microseconds per call.
//!
//! Unlike h2load, it gives each Put a distinct key, so that a store cannot coalesce writes.

use std::{sync::Arc, time::Duration};

use anyhow::{Result, ensure};
use clap::{Parser, ValueEnum};
use prost::bytes::Bytes;
use raincheck_client::{Channel, RetryPolicy, store::Store};
use raincheck_proto::{
    lab::{EchoRequest, lab_service_client::LabServiceClient},
    store::{PutRequest, store_service_client::StoreServiceClient},
};
use rustix::time::{ClockId, clock_gettime};
use tokio::{runtime, task::JoinSet, time::Instant};
use tonic::{Request, client::Grpc, codegen::http::uri::PathAndQuery, transport::Endpoint};

#[derive(Parser)]
struct Args {
    address: String,
    work: Workload,
    #[arg(long)]
    callers: usize,
    #[arg(long, default_value_t = 1)]
    connections: usize,
    #[arg(long)]
    bytes: usize,
    #[arg(long)]
    millis: u64,
    /// Use a single-threaded runtime in place of Tokio's default one.
    #[arg(long)]
    current_thread: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Workload {
    /// Echo through Raincheck's channel, with a retry policy.
    Echo,
    /// Echo through tonic's channel.
    TonicEcho,
    Put,
    /// Put through the typed client, which adds an idempotency key.
    KeyedPut,
    EtcdPut,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let mut runtime = match args.current_thread {
        true => runtime::Builder::new_current_thread(),
        false => runtime::Builder::new_multi_thread(),
    };
    runtime.enable_all().build()?.block_on(run(args))
}

async fn run(args: Args) -> Result<()> {
    let random_key = || format!("bench/{:016x}", fastrand::u64(..));
    let put = move |value| PutRequest { key: random_key(), value, ..PutRequest::default() };
    let builder = || Channel::builder(&args.address);
    match args.work {
        Workload::Echo => {
            let connect = || Ok(builder().retry(RetryPolicy::default()).build()?);
            let call = |channel, body| async {
                Ok(LabServiceClient::new(channel).echo(EchoRequest { body }).await.map(drop)?)
            };
            measure_calls(&args, connect, call).await
        }
        Workload::TonicEcho => {
            let connect = || Ok(Endpoint::new(format!("http://{}", args.address))?.connect_lazy());
            let call = |channel, body| async {
                Ok(LabServiceClient::new(channel).echo(EchoRequest { body }).await.map(drop)?)
            };
            measure_calls(&args, connect, call).await
        }
        Workload::Put => {
            let call = move |channel, value| async move {
                Ok(StoreServiceClient::new(channel).put(put(value)).await.map(drop)?)
            };
            measure_calls(&args, || Ok(builder().build()?), call).await
        }
        Workload::KeyedPut => {
            let call = move |store: Store, value| async move {
                Ok(store.put(random_key(), value).await.map(drop)?)
            };
            measure_calls(&args, || Ok(Store::from_builder(builder())?), call).await
        }
        Workload::EtcdPut => {
            let call = move |channel, value| async move {
                // etcd's `PutRequest` uses the same field numbers for the key and the value.
                let path = PathAndQuery::from_static("/etcdserverpb.KV/Put");
                let codec = tonic_prost::ProstCodec::<_, ()>::new();
                Ok(Grpc::new(channel)
                    .unary(Request::new(put(value)), path, codec)
                    .await
                    .map(drop)?)
            };
            measure_calls(&args, || Ok(builder().wait_for_ready(true).build()?), call).await
        }
    }
}

async fn measure_calls<C, F>(
    args: &Args,
    connect: impl Fn() -> Result<C>,
    call: impl Fn(C, Bytes) -> F + Send + Sync + 'static,
) -> Result<()>
where
    C: Clone + Send + 'static,
    F: Future<Output = Result<()>> + Send + 'static,
{
    let clients = (0..args.connections).map(|_| connect()).collect::<Result<Vec<_>>>()?;
    // Each payload is a different slice of random bytes, so that compression has no effect.
    let random_bytes: Bytes =
        std::iter::repeat_with(|| fastrand::u8(..)).take(args.bytes + (4 << 20)).collect();
    let bytes = args.bytes;
    let call = Arc::new(move |client| {
        let start = fastrand::usize(..random_bytes.len() - bytes);
        call(client, random_bytes.slice(start..start + bytes))
    });
    call(clients[0].clone()).await?;
    let run_callers = async |duration: Duration| {
        let end = Instant::now() + duration;
        let callers = clients.iter().cycle().map(|client| (client.clone(), call.clone()));
        let callers = callers.take(args.callers).map(|(client, call)| async move {
            let mut call_count = 0.0;
            while Instant::now() < end {
                call(client.clone()).await?;
                call_count += 1.0;
            }
            anyhow::Ok(call_count)
        });
        JoinSet::from_iter(callers).join_all().await.into_iter().sum::<Result<f64>>()
    };
    let duration = Duration::from_millis(args.millis);
    run_callers(duration / 10).await?;

    let cpu_time = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime));
    let start = Instant::now();
    let cpu_before = cpu_time()?;
    let call_count = run_callers(duration).await?;
    ensure!(call_count > 0.0, "no call completed in {duration:?}");
    let cpu_micros = (cpu_time()? - cpu_before).as_secs_f64() * 1e6;
    println!("{} {}", call_count / start.elapsed().as_secs_f64(), cpu_micros / call_count);
    Ok(())
}
