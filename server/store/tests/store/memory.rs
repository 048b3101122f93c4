//! Workloads that must not increase the process's peak memory.

use futures_util::future::join_all;
use raincheck_proto::store::*;
use tonic::Code;

use crate::{
    fault_proxy::{FaultProxy, ProxyMode},
    fixture::*,
    storage::Storage,
};

#[tokio::test]
async fn oversized_commit_is_refused_before_decoding() {
    let storage = Storage::embedded();
    let process = storage.start().await;
    let initial_mebibytes = process.get_peak_mebibytes();
    let request = CommitRequest { writes: vec![Write::default(); 2_000_000] };
    let status = process.raw_client().commit(request).await.unwrap_err();
    assert_eq!(status.message(), "writes is 2000000 items long; the limit is 1000");
    let growth_mebibytes = process.get_peak_mebibytes() - initial_mebibytes;
    assert!(growth_mebibytes < 80, "{growth_mebibytes} MiB");
}

#[tokio::test]
async fn stalled_watchers_do_not_buffer_the_history_that_they_replay() {
    const EVENT_COUNT: usize = 1500;
    let storage = Storage::embedded();
    let process = storage.start().await;
    let store = process.store();
    let first_revision = store.put("a", "").await.unwrap();
    // 24 MiB of history, of which the engine stores only the last value of each commit.
    let puts = vec![write::Kind::Put(put("a", vec![0; 16 << 10])); 100];
    for _ in 0..EVENT_COUNT / puts.len() {
        store.commit(puts.clone()).await.unwrap();
    }
    let initial_mebibytes = process.get_peak_mebibytes();
    let request = WatchRequest { after_revision: Some(first_revision), ..watch_request("") };
    let mut stalled_streams = Vec::new();
    for _ in 0..20 {
        stalled_streams.push(process.raw_client().watch(request.clone()).await.unwrap());
    }
    let mut watch = store.watch(request).await.unwrap();
    assert_eq!(read_events(&mut watch, EVENT_COUNT).await.len(), EVENT_COUNT);
    let growth_mebibytes = process.get_peak_mebibytes() - initial_mebibytes;
    assert!(growth_mebibytes < 20 * 8, "{growth_mebibytes} MiB");
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn calls_during_outage_retain_no_memory() {
    let storage = Storage::postgres().await;
    let proxy = FaultProxy::start(&storage).await;
    let replica = proxy.start_replica().await;
    let large = put("a", vec![0; 256 << 10]);
    let send_mebibytes = async |mebibytes| {
        let callers = (0..16).map(async |_| {
            let mut client = replica.raw_client();
            for _ in 0..mebibytes / 4 {
                let get = client.get(GetRequest { key: "a".into() }).await.unwrap_err();
                let put = client.put(large.clone()).await.unwrap_err();
                assert_eq!([get.code(), put.code()], [Code::Unavailable; 2]);
            }
        });
        with_timeout(join_all(callers)).await;
    };
    proxy.set_mode(ProxyMode::Blackhole);
    send_mebibytes(64).await;
    let initial_mebibytes = replica.get_peak_mebibytes();
    send_mebibytes(256).await;
    let growth_mebibytes = replica.get_peak_mebibytes() - initial_mebibytes;
    assert!(growth_mebibytes < 64, "{growth_mebibytes} MiB");
}
