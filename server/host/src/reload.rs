//! Applies changed limits, quotas, log level, certificates and tokens to a running server.

use std::{fs, io, time::Duration};

use clap::{ArgMatches, Args, Command, FromArgMatches};
use raincheck::Control;
use tokio::signal::unix::{SignalKind, signal};

use crate::{
    access::Access,
    logging::Logging,
    settings::ReloadableSettings,
    sources::{self, Sources},
};

/// Files are polled, not watched, which also detects Kubernetes swapping a parent symlink.
const POLL_INTERVAL: Duration = Duration::from_millis(500);

pub(crate) struct Reloader {
    sources: Sources,
    startup_matches: ArgMatches,
    logging: Logging,
    pub(crate) access: Access,
}

impl Reloader {
    pub(crate) fn new(
        sources: Sources,
        startup_matches: ArgMatches,
        logging: Logging,
        access: Access,
    ) -> Self {
        Self { sources, startup_matches, logging, access }
    }

    pub(crate) fn watch_files(self, control: Control) -> io::Result<impl Future<Output = ()>> {
        let mut hangups = signal(SignalKind::hangup())?;
        let files =
            sources::config_path(&self.startup_matches).into_iter().chain(self.access.files());
        let paths: Vec<_> = files.cloned().collect();
        let has_file = !paths.is_empty();
        let read_files = move || paths.iter().map(|path| fs::read(path).ok()).collect::<Vec<_>>();
        let mut applied = read_files();
        Ok(async move {
            let mut current = applied.clone();
            loop {
                let is_sighup = tokio::select! {
                    _ = hangups.recv() => true,
                    () = tokio::time::sleep(POLL_INTERVAL), if has_file => false,
                };
                let previous = std::mem::replace(&mut current, read_files());
                // Require two identical reads, so that a partially written file is not applied.
                if is_sighup || current != applied && current == previous {
                    applied = current.clone();
                    self.reload(&control);
                }
            }
        })
    }

    /// Reloads each part independently, so that an invalid certificate cannot block a token
    /// revocation.
    fn reload(&self, control: &Control) {
        let mut is_successful = true;
        for (part, result) in [
            ("settings", self.reload_settings(control)),
            ("certificates", self.access.reload_tls(control)),
            ("principals", self.access.reload_credentials()),
        ] {
            if let Err(error) = result {
                tracing::error!("cannot reload {part}, keeping the previous values: {error:#}");
                is_successful = false;
            }
        }
        if is_successful {
            tracing::info!("settings reloaded");
        }
    }

    fn reload_settings(&self, control: &Control) -> anyhow::Result<()> {
        let matches = self.sources.read()?;
        let settings = ReloadableSettings::from_arg_matches(&matches)?;
        control.set_limits(settings.limits())?;
        self.logging.set_level(&settings.log_level)?;

        let reloadable = ReloadableSettings::augment_args(Command::new(""));
        let needs_restart =
            |id: &&clap::Id| reloadable.get_arguments().all(|flag| flag.get_id() != *id);
        for id in self.sources.flags().map(|flag| flag.get_id()).filter(needs_restart) {
            let before = self.startup_matches.get_raw(id.as_str()).into_iter().flatten();
            let after = matches.get_raw(id.as_str()).into_iter().flatten();
            if before.ne(after) {
                tracing::warn!("{id} has changed, and takes effect only after a restart");
            }
        }
        Ok(())
    }
}
