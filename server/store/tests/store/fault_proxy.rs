//! A TCP proxy between a store and its database, which injects network faults.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, copy},
    net::{TcpListener, TcpStream},
    sync::watch,
};

use crate::{
    storage::Storage,
    store_process::{StoreProcess, create_command_with},
};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ProxyMode {
    Forward,
    /// Closes existing and new connections.
    Disconnect,
    /// Forwards nothing and closes nothing, as when a host becomes unreachable.
    Blackhole,
    /// Blackholes existing connections and forwards new ones, as when a NAT loses its table.
    BlackholeExisting,
    /// Forwards the next COMMIT to the database, and drops its response.
    DropCommitResponse,
    /// Forwards only part of the next write statement, then switches to `Blackhole`.
    StallMidWrite,
}

pub(crate) struct FaultProxy {
    url: String,
    mode: Arc<watch::Sender<ProxyMode>>,
    connection_count: Arc<AtomicUsize>,
}

impl FaultProxy {
    pub(crate) async fn start(storage: &Storage) -> Self {
        let url = storage.url.as_ref().unwrap();
        let target = url.split_once('@').unwrap().1.split_once('/').unwrap().0.to_owned();
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        // TLS is disabled so that the proxy can recognize a COMMIT.
        let url =
            url.replace(&target, &listener.local_addr().unwrap().to_string()) + "&sslmode=disable";
        let mode = Arc::new(watch::Sender::new(ProxyMode::Forward));
        let connection_count = Arc::new(AtomicUsize::new(0));
        let proxy = Self { url, mode: mode.clone(), connection_count: connection_count.clone() };
        tokio::spawn(async move {
            while let Ok((store, _)) = listener.accept().await {
                connection_count.fetch_add(1, Relaxed);
                tokio::spawn(forward_bytes(store, target.clone(), mode.clone()));
            }
        });
        proxy
    }

    pub(crate) async fn start_replica(&self) -> StoreProcess {
        StoreProcess::spawn(&mut self.create_replica_command()).await
    }

    pub(crate) fn create_replica_command(&self) -> tokio::process::Command {
        create_command_with("--postgres", &self.url)
    }

    pub(crate) fn connection_count(&self) -> usize {
        self.connection_count.load(Relaxed)
    }

    pub(crate) fn has_mode(&self, mode: ProxyMode) -> bool {
        *self.mode.borrow() == mode
    }

    pub(crate) fn set_mode(&self, mode: ProxyMode) {
        self.mode.send_replace(mode);
    }
}

async fn forward_bytes(
    mut store: TcpStream,
    target: String,
    mode: Arc<watch::Sender<ProxyMode>>,
) -> std::io::Result<()> {
    let is_existing = *mode.borrow() != ProxyMode::BlackholeExisting;
    let is_blackholed = |mode: &ProxyMode| {
        *mode == ProxyMode::Blackhole || *mode == ProxyMode::BlackholeExisting && is_existing
    };
    let mut database = TcpStream::connect(target).await?;
    store.set_nodelay(true).and(database.set_nodelay(true))?;
    let (mut from_store, mut to_store) = store.split();
    let (mut from_database, mut to_database) = database.split();
    let requests = async {
        let mut buffer = vec![0; 1 << 16];
        loop {
            let length = from_store.read(&mut buffer).await?;
            let is_write = || buffer[..length].windows(8).any(|window| window == b"WITH put");
            if *mode.borrow() == ProxyMode::StallMidWrite && is_write() {
                to_database.write_all(&buffer[..length - 40]).await?;
                mode.send_replace(ProxyMode::Blackhole);
                return Ok(false);
            }
            to_database.write_all(&buffer[..length]).await?;
            let should_drop_response = *mode.borrow() == ProxyMode::DropCommitResponse
                && buffer[..length].ends_with(b"COMMIT\0");
            if length == 0 || should_drop_response {
                return std::io::Result::Ok(should_drop_response);
            }
        }
    };
    let stops_forwarding = |mode: &ProxyMode| *mode == ProxyMode::Disconnect || is_blackholed(mode);
    let mut changes = mode.subscribe();
    let is_response_dropped = tokio::select! {
        biased;
        _ = async { changes.wait_for(stops_forwarding).await.map(drop) } => false,
        should_drop_response = requests => should_drop_response?,
        _ = copy(&mut from_database, &mut to_store) => false,
    };
    if is_response_dropped {
        mode.send_replace(ProxyMode::Forward);
        to_database.shutdown().await?;
        copy(&mut from_database, &mut tokio::io::sink()).await?;
    }
    let _ = changes.wait_for(|mode| !is_blackholed(mode)).await;
    Ok(())
}
