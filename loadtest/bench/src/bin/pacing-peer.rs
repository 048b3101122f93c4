//! The two peers of the pacing benchmark: a server that logs arrival times, and a load generator
//! that paces itself with a sliding window over its own send times.

use std::{
    collections::VecDeque,
    convert::Infallible,
    fs::File,
    future::ready,
    io::Write,
    net::SocketAddr,
    path::PathBuf,
    sync::mpsc,
    thread,
    time::{Duration, Instant, UNIX_EPOCH},
};

use anyhow::Result;
use clap::Parser;
use raincheck_proto::lab::{EchoRequest, lab_service_client::LabServiceClient};
use tonic::{Request, Response, server::Grpc, transport::Server};
use tonic_prost::ProstCodec;
use tower::service_fn;

#[derive(Parser)]
enum Peer {
    /// Responds to every call with an empty message, and logs its arrival in Unix microseconds.
    Count {
        log: PathBuf,
        #[arg(long)]
        listen: SocketAddr,
    },
    /// Calls Echo, sleeping after each send until the last `window` sends span `window / rate`
    /// seconds.
    Slide { address: String, rate: u32, window: usize, seconds: u64 },
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    match Peer::parse() {
        Peer::Count { log, listen } => log_arrivals(File::create(log)?, listen).await,
        Peer::Slide { address, rate, window, seconds } => {
            let client = LabServiceClient::connect(format!("http://{address}")).await?;
            let runtime = tokio::runtime::Handle::current();
            let send = move || {
                let mut client = client.clone();
                runtime.spawn(async move { client.echo(EchoRequest::default()).await });
            };
            let duration = Duration::from_secs(seconds);
            Ok(tokio::task::spawn_blocking(move || {
                send_with_sliding_window(rate, window, duration, send)
            })
            .await?)
        }
    }
}

async fn log_arrivals(mut log: File, listen: SocketAddr) -> Result<()> {
    let (arrival_sender, arrival_receiver) = mpsc::channel::<u128>();
    thread::spawn(move || {
        loop {
            thread::sleep(Duration::from_millis(20));
            let lines: String =
                arrival_receiver.try_iter().map(|micros| format!("{micros}\n")).collect();
            log.write_all(lines.as_bytes()).expect("the log is writable");
        }
    });
    let echo = service_fn(move |request: tonic::codegen::http::Request<tonic::body::Body>| {
        let _ = arrival_sender.send(UNIX_EPOCH.elapsed().unwrap_or_default().as_micros());
        let handler = service_fn(|_: Request<EchoRequest>| ready(Ok(Response::new(()))));
        async move {
            Ok::<_, Infallible>(Grpc::new(ProstCodec::default()).unary(handler, request).await)
        }
    });
    Ok(Server::builder().serve(listen, echo).await?)
}

fn send_with_sliding_window(rate: u32, window: usize, duration: Duration, send: impl Fn()) {
    let start = Instant::now();
    let mut send_times = VecDeque::new();
    while start.elapsed() < duration {
        send();
        if send_times.len() == window {
            send_times.pop_front();
        }
        send_times.push_back(Instant::now());
        let span = Duration::from_secs(send_times.len() as u64) / rate;
        thread::sleep(span.saturating_sub(send_times[0].elapsed()));
    }
}
