//! The store's own metrics, as the admin port serves them.

use std::time::Instant;

use raincheck_proto::store::write::Kind;

use crate::{fixture::*, storage::Storage};

#[tokio::test]
async fn commit_records_batch_size_and_sync_duration() {
    let storage = Storage::new().await;
    let process = storage.start().await;
    let start_time = Instant::now();
    for writes in [1, 3, 100] {
        process.raw_client().commit(commit(vec![Kind::Put(put("a", "")); writes])).await.unwrap();
    }
    let seconds = start_time.elapsed().as_secs_f64();
    let page = process.get_admin_page("/metrics").await;
    let get_metric = |name: &str| -> f64 {
        let name = format!("raincheck_store_commit_{name} ");
        page.lines().find_map(|line| line.strip_prefix(&name)).expect(&name).parse().unwrap()
    };
    assert_eq!([get_metric("batch_size_count"), get_metric("batch_size_sum")], [3., 104.]);
    let get_bucket = |bound| get_metric(&format!("batch_size_bucket{{le=\"{bound}\"}}"));
    assert_eq!([1, 2, 4, 64, 128].map(get_bucket), [1., 1., 2., 2., 3.]);
    assert_eq!(get_metric("sync_duration_seconds_count"), 3.);
    let sync_seconds = get_metric("sync_duration_seconds_sum");
    assert!(0. < sync_seconds && sync_seconds < seconds, "{sync_seconds}");
}
