//! Turns a snapshot into the messages of an Export: its entries, then its idempotency records.

use futures_util::{StreamExt, stream};
use raincheck_proto::store::ExportResponse;
use tonic::Status;

use crate::{
    clock::read_wall_millis,
    engine_api::{ReadPoint, Snapshot},
    idempotency::export_record,
};

pub(crate) type ExportStream = stream::BoxStream<'static, Result<ExportResponse, Status>>;

struct SnapshotReader {
    snapshot: Box<dyn Snapshot>,
    record_id_prefix: Option<Vec<u8>>,
    wall_millis: u64,
    /// The read point of the first page, which every message repeats.
    read_point: Option<ReadPoint>,
    has_read_entries: bool,
}

/// An empty snapshot still yields one message, which carries its revision. Records are included if
/// `record_id_prefix` is set and their ids start with it.
pub(super) fn stream_messages(
    snapshot: Box<dyn Snapshot>,
    record_id_prefix: Option<Vec<u8>>,
) -> ExportStream {
    let reader = SnapshotReader {
        snapshot,
        record_id_prefix,
        wall_millis: read_wall_millis(),
        read_point: None,
        has_read_entries: false,
    };
    let messages = stream::try_unfold(reader, async |mut reader| {
        Ok(reader.read_message().await?.map(|message| (message, reader)))
    });
    messages.boxed()
}

impl SnapshotReader {
    async fn read_message(&mut self) -> Result<Option<ExportResponse>, Status> {
        let mut message = ExportResponse { time_millis: self.wall_millis, ..Default::default() };
        if let Some(ReadPoint { revision, now_millis }) = self.read_point
            && self.has_read_entries
        {
            let Some(id_prefix) = &self.record_id_prefix else { return Ok(None) };
            let records = self.snapshot.next_records().await?;
            if records.is_empty() {
                return Ok(None);
            }
            for record in records.into_iter().filter(|record| record.id.starts_with(id_prefix)) {
                let exported = export_record(record, now_millis).map_err(|error| {
                    Status::data_loss(format!("an idempotency record is corrupt: {error}"))
                })?;
                message.idempotency_records.extend(exported);
            }
            return Ok(Some(ExportResponse { revision, ..message }));
        }
        let page = self.snapshot.next_page().await?;
        self.has_read_entries = !page.has_more;
        let ReadPoint { revision, now_millis } = *self.read_point.get_or_insert(page.read_point);
        let live = page.entries.into_iter().filter(|(_, stored)| !stored.has_expired(now_millis));
        let entries = live.map(|(key, stored)| stored.into_entry(key, now_millis)).collect();
        Ok(Some(ExportResponse { revision, entries, ..message }))
    }
}
