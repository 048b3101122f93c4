//! Copies a snapshot to a temporary file at full speed, and streams that file to the client.

use std::{fs::File, io, os::unix::fs::FileExt, sync::Arc};

use bytes::Bytes;
use futures_util::{StreamExt, future::ready, stream};
use prost::Message;
use raincheck_proto::store::ExportResponse;
use tokio::{runtime::Handle, sync::mpsc};
use tonic::Status;

use super::messages::ExportStream;

enum SpoolItem {
    /// The location of one message in the file.
    Written { offset: u64, bytes: usize },
    /// The last item: an empty stream, an error, or the messages that could not be written.
    Remainder(ExportStream),
}

/// If `file` is an error or fills up, `source` is read at the client's rate instead: completing a
/// backup matters more than the database's performance.
pub(super) fn spool_to_file(source: ExportStream, file: io::Result<File>) -> ExportStream {
    let Ok(file) = file.inspect_err(warn_spool_unavailable).map(Arc::new) else { return source };
    let (sender, mut items) = mpsc::unbounded_channel();
    let writer_file = file.clone();
    tokio::task::spawn_blocking(move || {
        let remainder = write_messages(source, &writer_file, &sender);
        let _ = sender.send(SpoolItem::Remainder(remainder));
    });
    let mut has_ended = false;
    let items = stream::poll_fn(move |cx| {
        items.poll_recv(cx).map(|item| match item {
            None if !has_ended => {
                has_ended = true;
                Some(SpoolItem::Remainder(stream_once(Err(Status::internal(
                    "the export's spool task stopped",
                )))))
            }
            item => item.inspect(|item| has_ended = matches!(item, SpoolItem::Remainder(_))),
        })
    });
    let messages = items.flat_map(move |item| match item {
        SpoolItem::Written { offset, bytes } => {
            stream_once(read_message(&file, offset, bytes).map_err(|error| {
                Status::unavailable(format!("the export's temporary file cannot be read: {error}"))
            }))
        }
        SpoolItem::Remainder(remainder) => remainder,
    });
    messages.boxed()
}

/// Writes `source` to `file`, and returns the part of the stream that was not written.
fn write_messages(
    mut source: ExportStream,
    file: &File,
    items: &mpsc::UnboundedSender<SpoolItem>,
) -> ExportStream {
    let mut offset = 0;
    while let Some(next) = Handle::current().block_on(source.next()) {
        let Ok(message) = &next else { return stream_once(next) };
        let encoded = message.encode_to_vec();
        if let Err(error) = file.write_all_at(&encoded, offset) {
            warn_spool_unavailable(&error);
            return stream_once(next).chain(source).boxed();
        }
        if items.send(SpoolItem::Written { offset, bytes: encoded.len() }).is_err() {
            break;
        }
        offset += encoded.len() as u64;
    }
    stream::empty().boxed()
}

fn read_message(file: &File, offset: u64, bytes: usize) -> io::Result<ExportResponse> {
    let mut encoded = vec![0; bytes];
    file.read_exact_at(&mut encoded, offset)?;
    Ok(ExportResponse::decode(Bytes::from(encoded))?)
}

fn stream_once(item: Result<ExportResponse, Status>) -> ExportStream {
    stream::once(ready(item)).boxed()
}

fn warn_spool_unavailable(error: &io::Error) {
    tracing::warn!(
        "an export cannot use {} (set by TMPDIR), so a slow client will delay the database's vacuum: {error}",
        std::env::temp_dir().display()
    );
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn spool_preserves_messages_and_error_with_or_without_file() {
        let unwritable = File::open("/dev/null");
        for file in [tempfile::tempfile(), unwritable, Err(io::Error::other("read-only"))] {
            let message = |revision| Ok(ExportResponse { revision, ..ExportResponse::default() });
            let source = stream::iter([message(1), message(300), Err(Status::data_loss(""))]);
            let spooled = spool_to_file(source.boxed(), file)
                .map(|result| result.ok().map(|message| message.revision));
            assert_eq!(spooled.collect::<Vec<_>>().await, [Some(1), Some(300), None]);
        }
    }
}
