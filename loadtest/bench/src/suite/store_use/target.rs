//! The same operations on Raincheck's store and on etcd.

use std::{fs, path::Path, time::Duration};

use anyhow::{Context, Result, ensure};
use prost::{Message, bytes::Bytes};
use raincheck_client::Channel;
use raincheck_proto::store::{
    CommitRequest, DeletePrefixRequest, DeleteRequest, ListRequest, LockRequest, PutRequest,
    WatchRequest, Write, store_service_client::StoreServiceClient, write::Kind,
};
use tempfile::TempDir;
use tokio_stream::StreamExt;
use tonic::{Request, Streaming, client::Grpc, codegen::http::uri::PathAndQuery};
use tonic_prost::ProstCodec;

use crate::{
    harness::{Bench, Server},
    suite::store::{serve_etcd, serve_store},
};

/// etcd's default limit on the operations of one transaction.
const ETCD_TRANSACTION_PUTS: usize = 128;

const LOCK_TTL: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Product {
    Raincheck,
    Etcd,
}

/// A running server with a new data directory.
pub(super) struct Target {
    product: Product,
    pub(super) server: Server,
    directory: TempDir,
}

/// One connection to a [`Target`].
#[derive(Clone)]
pub(super) struct Client {
    product: Product,
    channel: Channel,
}

/// etcd's `RangeRequest`, `DeleteRangeRequest` and `WatchCreateRequest`. It is also a `PutRequest`,
/// whose lease is `limit`.
#[derive(Clone, Message)]
pub(super) struct EtcdRange {
    #[prost(bytes = "bytes", tag = "1")]
    pub(super) key: Bytes,
    #[prost(bytes = "bytes", tag = "2")]
    pub(super) end_or_value: Bytes,
    #[prost(int64, tag = "3")]
    pub(super) limit: i64,
}

/// Any of etcd's messages whose second field is a message, bytes or a list of either.
#[derive(Message)]
pub(super) struct EtcdList {
    #[prost(bytes = "bytes", repeated, tag = "2")]
    pub(super) items: Vec<Bytes>,
}

/// etcd's `LockRequest`, which also reads the id in a `LeaseGrantResponse`.
#[derive(Message)]
struct EtcdLock {
    #[prost(bytes = "bytes", tag = "1")]
    name: Bytes,
    #[prost(int64, tag = "2")]
    lease: i64,
}

/// The events of etcd's `WatchResponse`.
#[derive(Message)]
pub(super) struct EtcdEvents {
    #[prost(message, repeated, tag = "11")]
    events: Vec<()>,
}

/// The events of a Raincheck `WatchResponse`.
#[derive(Message)]
pub(super) struct StoreEvents {
    #[prost(message, repeated, tag = "2")]
    events: Vec<()>,
}

pub(super) enum EventStream {
    Raincheck(Streaming<StoreEvents>),
    Etcd(Streaming<EtcdEvents>),
}

impl Target {
    pub(super) fn start(bench: &Bench, product: Product) -> Result<Self> {
        let directory = TempDir::new_in(bench.temporary_directory())?;
        let serve = if product == Product::Etcd { serve_etcd } else { serve_store };
        Ok(Self { product, server: serve(bench, &directory)?, directory })
    }

    pub(super) fn connect(&self) -> Result<Client> {
        let channel = Channel::builder(&self.server.address).wait_for_ready(true).build()?;
        Ok(Client { product: self.product, channel })
    }

    /// The size of the data directory without its write-ahead logs.
    pub(super) fn measure_data_mebibytes(&self) -> f64 {
        fn measure_bytes(path: &Path) -> u64 {
            match fs::read_dir(path) {
                Ok(entries) => entries.flatten().map(|entry| measure_bytes(&entry.path())).sum(),
                Err(_) => path.metadata().map_or(0, |metadata| metadata.len()),
            }
        }
        let name = if self.product == Product::Etcd { "member/snap" } else { "fjall/keyspaces" };
        measure_bytes(&self.directory.path().join(name)) as f64 / f64::from(1 << 20)
    }
}

impl Client {
    pub(super) fn store(&self) -> StoreServiceClient<Channel> {
        StoreServiceClient::new(self.channel.clone())
    }

    pub(super) async fn put(&self, key: String, value: Bytes) -> Result<()> {
        match self.product {
            Product::Raincheck => {
                _ = self.store().put(PutRequest { key, value, ..PutRequest::default() }).await?
            }
            Product::Etcd => self.call("/etcdserverpb.KV/Put", create_etcd_put(key, value)).await?,
        }
        Ok(())
    }

    /// Puts up to 1,000 empty values, in as few transactions as possible.
    pub(super) async fn put_keys(&self, keys: Vec<String>) -> Result<()> {
        if self.product == Product::Raincheck {
            return self.commit_puts(keys, 0).await;
        }
        for keys in keys.chunks(ETCD_TRANSACTION_PUTS) {
            let operations = keys.iter().map(|key| {
                let put = create_etcd_put(key.clone(), Bytes::new());
                EtcdList { items: vec![put.encode_to_vec().into()] }.encode_to_vec().into()
            });
            self.call::<_, ()>("/etcdserverpb.KV/Txn", EtcdList { items: operations.collect() })
                .await?;
        }
        Ok(())
    }

    /// Raincheck only.
    pub(super) async fn commit_puts(&self, keys: Vec<String>, ttl_millis: u64) -> Result<()> {
        let puts =
            keys.into_iter().map(|key| PutRequest { key, ttl_millis, ..PutRequest::default() });
        let writes = puts.map(|put| Write { kind: Some(Kind::Put(put)) }).collect();
        Ok(self.store().commit(CommitRequest { writes }).await.map(drop)?)
    }

    pub(super) async fn delete_prefix(&self, prefix: String) -> Result<()> {
        match self.product {
            Product::Raincheck => {
                _ = self.store().delete_prefix(DeletePrefixRequest { prefix }).await?
            }
            Product::Etcd => {
                self.call("/etcdserverpb.KV/DeleteRange", create_etcd_range(&prefix, 0)).await?
            }
        }
        Ok(())
    }

    /// Returns the number of entries in the first page.
    pub(super) async fn list(&self, prefix: &str, page_size: u32) -> Result<usize> {
        Ok(match self.product {
            Product::Raincheck => {
                let request =
                    ListRequest { prefix: prefix.into(), page_size, ..ListRequest::default() };
                self.store().list(request).await?.get_ref().entries.len()
            }
            Product::Etcd => {
                let request = create_etcd_range(prefix, page_size.into());
                self.call::<_, EtcdList>("/etcdserverpb.KV/Range", request).await?.items.len()
            }
        })
    }

    /// Returns once the watch is established.
    pub(super) async fn watch(&self, prefix: String) -> Result<EventStream> {
        let mut grpc = Grpc::new(self.channel.clone());
        let mut stream = match self.product {
            Product::Raincheck => {
                let request = Request::new(WatchRequest {
                    key: prefix,
                    prefix: true,
                    ..WatchRequest::default()
                });
                let path = PathAndQuery::from_static("/raincheck.store.v1.StoreService/Watch");
                EventStream::Raincheck(
                    grpc.server_streaming(request, path, ProstCodec::new()).await?.into_inner(),
                )
            }
            Product::Etcd => EventStream::Etcd(self.watch_etcd(&prefix).await?),
        };
        stream.count_next_events().await?;
        Ok(stream)
    }

    /// The stream's first message confirms that the watch is established.
    pub(super) async fn watch_etcd<R: Message + Default + 'static>(
        &self,
        prefix: &str,
    ) -> Result<Streaming<R>> {
        // prost encodes bytes as a message whose first field holds them.
        let create = create_etcd_range(prefix, 0).encode_to_vec();
        let requests = Request::new(tokio_stream::once(create).chain(tokio_stream::pending()));
        let path = PathAndQuery::from_static("/etcdserverpb.Watch/Watch");
        let mut grpc = Grpc::new(self.channel.clone());
        Ok(grpc.streaming(requests, path, ProstCodec::new()).await?.into_inner())
    }

    /// Returns the id of a lease for etcd's locks. Raincheck needs none.
    pub(super) async fn create_lease(&self) -> Result<i64> {
        match self.product {
            Product::Raincheck => Ok(0),
            Product::Etcd => Ok(self
                .call::<_, EtcdLock>("/etcdserverpb.Lease/LeaseGrant", LOCK_TTL.as_secs())
                .await?
                .lease),
        }
    }

    /// Acquires a lock, calls `on_acquired` and releases the lock.
    pub(super) async fn lock_and_unlock(
        &self,
        lease: i64,
        on_acquired: impl FnOnce(),
    ) -> Result<()> {
        let key = "lock";
        if self.product == Product::Etcd {
            let mut response: EtcdList =
                self.call("/v3lockpb.Lock/Lock", EtcdLock { name: key.into(), lease }).await?;
            let held_key = response.items.pop().context("the lock has no key")?;
            on_acquired();
            return self.call("/v3lockpb.Lock/Unlock", held_key).await;
        }
        let request = LockRequest {
            key: key.into(),
            ttl_millis: LOCK_TTL.as_millis() as u64,
            ..LockRequest::default()
        };
        let held = self.store().lock(request).await?.into_inner();
        ensure!(held.acquired, "the lock was not acquired");
        on_acquired();
        Ok(self
            .store()
            .delete(DeleteRequest { key: key.into(), if_revision: Some(held.revision) })
            .await
            .map(drop)?)
    }

    pub(super) async fn call<T: Message + 'static, R: Message + Default + 'static>(
        &self,
        path: &'static str,
        request: T,
    ) -> Result<R> {
        let mut grpc = Grpc::new(self.channel.clone());
        Ok(grpc
            .unary(Request::new(request), PathAndQuery::from_static(path), ProstCodec::new())
            .await?
            .into_inner())
    }
}

impl EventStream {
    /// Waits for a message, and returns its number of events.
    pub(super) async fn count_next_events(&mut self) -> Result<usize> {
        let count = match self {
            Self::Raincheck(stream) => {
                stream.message().await?.map(|response| response.events.len())
            }
            Self::Etcd(stream) => stream.message().await?.map(|response| response.events.len()),
        };
        count.context("a watch has ended")
    }
}

fn create_etcd_put(key: String, value: Bytes) -> EtcdRange {
    EtcdRange { key: key.into(), end_or_value: value, limit: 0 }
}

pub(super) fn create_etcd_range(prefix: &str, limit: i64) -> EtcdRange {
    EtcdRange {
        key: prefix.to_owned().into(),
        end_or_value: [prefix.as_bytes(), &[0xff]].concat().into(),
        limit,
    }
}
