//! etcd's lock recipe with one watch for a contender's lifetime, which is its fastest form.
//!
//! etcd's own lock opens a watch for each wait, at a revision that has passed. The server catches
//! such a watch up only every 100 ms, which limits the rate of handoffs.

use anyhow::{Context, Result};
use prost::{Message, bytes::Bytes};
use tonic::Streaming;

use super::target::{Client, EtcdList, EtcdRange, create_etcd_range};

const PREFIX: &str = "lock/";

const DELETE_EVENT: i32 = 1;

#[derive(Message)]
struct KeyValue {
    #[prost(bytes = "bytes", tag = "1")]
    key: Bytes,
    #[prost(int64, tag = "3")]
    mod_revision: i64,
}

#[derive(Message)]
struct RangeResponse {
    #[prost(message, repeated, tag = "2")]
    entries: Vec<KeyValue>,
}

#[derive(Message)]
struct ResponseOp {
    #[prost(message, optional, tag = "1")]
    range: Option<RangeResponse>,
}

#[derive(Message)]
struct TxnResponse {
    #[prost(message, repeated, tag = "3")]
    responses: Vec<ResponseOp>,
}

#[derive(Message)]
struct Event {
    #[prost(int32, tag = "1")]
    kind: i32,
    #[prost(message, required, tag = "2")]
    entry: KeyValue,
}

#[derive(Message)]
struct WatchResponse {
    #[prost(message, repeated, tag = "11")]
    events: Vec<Event>,
}

pub(super) struct WatchingContender {
    client: Client,
    key: Bytes,
    lease: i64,
    watch: Streaming<WatchResponse>,
}

impl WatchingContender {
    pub(super) async fn start(client: Client, lease: i64) -> Result<Self> {
        let mut watch = client.watch_etcd(PREFIX).await?;
        watch.message().await?;
        Ok(Self { client, key: format!("{PREFIX}{lease:x}").into(), lease, watch })
    }

    /// Creates this contender's key, waits until the earlier ones are deleted, calls `on_acquired`
    /// and deletes the key.
    pub(super) async fn lock_and_unlock(&mut self, on_acquired: impl FnOnce()) -> Result<()> {
        let put =
            EtcdRange { key: self.key.clone(), end_or_value: Bytes::new(), limit: self.lease };
        // A `RequestOp` has a range as its first field, and a put as its second.
        let operations = [
            EtcdList { items: vec![put.encode_to_vec().into()] }.encode_to_vec().into(),
            create_etcd_range(PREFIX, 0).encode_to_vec().encode_to_vec().into(),
        ];
        let request = EtcdList { items: operations.into() };
        let mut response: TxnResponse = self.client.call("/etcdserverpb.KV/Txn", request).await?;
        let range = response.responses.pop().and_then(|operation| operation.range);
        let mut earlier = range.context("the transaction returned no range")?.entries;
        earlier.retain(|entry| entry.key != self.key);
        while !earlier.is_empty() {
            let events = self.watch.message().await?.context("a watch has ended")?.events;
            for Event { entry: deleted, .. } in
                events.into_iter().filter(|event| event.kind == DELETE_EVENT)
            {
                earlier.retain(|entry| {
                    entry.key != deleted.key || entry.mod_revision > deleted.mod_revision
                });
            }
        }
        on_acquired();
        self.client.call("/etcdserverpb.KV/DeleteRange", self.key.clone()).await
    }
}
