//! Sends readiness and watchdog notifications to systemd. Does nothing without systemd.

use sd_notify::{NotifyState, notify, watchdog_enabled};

pub(crate) fn notify_ready() {
    notify_systemd(NotifyState::Ready);
    if let Some(timeout) = watchdog_enabled() {
        tokio::spawn(async move {
            loop {
                notify_systemd(NotifyState::Watchdog);
                tokio::time::sleep(timeout / 3).await;
            }
        });
    }
}

pub(crate) fn notify_stopping() {
    notify_systemd(NotifyState::Stopping);
}

fn notify_systemd(state: NotifyState<'_>) {
    if let Err(error) = notify(&[state]) {
        tracing::warn!(%error, "cannot notify systemd");
    }
}
