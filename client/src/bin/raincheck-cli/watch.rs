//! The `watch` command.

use std::convert::Infallible;

use raincheck_client::store::{
    Store, Update,
    proto::{EventKind, WatchRequest},
};
use tonic::{Code, Status};

use crate::{
    exit::{CliError, ExitStatus},
    output::Output,
};

pub(crate) async fn print_changes(
    store: &Store,
    request: WatchRequest,
    output: &mut Output,
) -> Result<Infallible, CliError> {
    let prefix = request.key.clone();
    let mut watch = store.watch(request).await.map_err(convert_status)?;
    let mut is_first_update = true;
    loop {
        match watch.next_update().await.map_err(convert_status)? {
            Update::Snapshot(entries) => {
                if !is_first_update {
                    output.write_event("reset", watch.revision(), &prefix, None)?;
                }
                for entry in entries {
                    output.write_event(
                        "snapshot",
                        entry.revision,
                        &entry.key,
                        Some(&entry.value),
                    )?;
                }
            }
            Update::Events(events) => {
                for event in events {
                    let kind =
                        event.kind().as_str_name().trim_start_matches("EVENT_KIND_").to_lowercase();
                    let value = (event.kind() == EventKind::Put).then_some(&event.value[..]);
                    output.write_event(&kind, event.revision, &event.key, value)?;
                }
            }
        }
        is_first_update = false;
        output.flush()?;
    }
}

fn convert_status(status: Status) -> CliError {
    match status.code() {
        Code::OutOfRange => CliError(ExitStatus::HistoryGap, status.message().into()),
        _ => status.into(),
    }
}
