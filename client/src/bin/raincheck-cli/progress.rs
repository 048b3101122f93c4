//! Shows an export's progress on standard error, if that is a terminal.

use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};
use raincheck_client::store::proto::ExportResponse;

const BAR_TEMPLATE: &str =
    "[{wide_bar}] {percent:>3}%  {human_pos}/{human_len} keys, {msg}, {eta} left";

/// Used until the store sends an estimate of its key count.
const COUNTER_TEMPLATE: &str = "{spinner} {human_pos} keys, {msg}";

/// Dropping it clears its line.
pub(crate) struct Progress {
    bar: ProgressBar,
    exported_bytes: u64,
}

impl Progress {
    pub(crate) fn new() -> Self {
        let bar = ProgressBar::no_length().with_style(build_style(COUNTER_TEMPLATE));
        Self { bar: bar.with_finish(ProgressFinish::AndClear), exported_bytes: 0 }
    }

    pub(crate) fn is_shown(&self) -> bool {
        !self.bar.is_hidden()
    }

    pub(crate) fn advance(&mut self, message: &ExportResponse) {
        let sizes = message.entries.iter().map(|entry| entry.key.len() + entry.value.len());
        self.exported_bytes += sizes.sum::<usize>() as u64;
        let is_first = self.bar.position() == 0;
        let key_count = self.bar.position() + message.entries.len() as u64;
        if message.estimated_entries > 0 {
            self.bar.set_style(build_style(BAR_TEMPLATE));
            self.bar.set_length(message.estimated_entries.max(key_count));
        }
        self.bar.set_position(key_count);
        self.bar.set_message(HumanBytes(self.exported_bytes).to_string());
        if is_first {
            // The initial wait for the estimate would distort the transfer rate.
            self.bar.reset_eta();
        }
    }
}

fn build_style(template: &str) -> ProgressStyle {
    ProgressStyle::with_template(template).expect("the template is valid").progress_chars("=> ")
}

#[cfg(test)]
mod tests {
    use raincheck_client::store::proto::Entry;

    use super::*;

    #[test]
    fn bar_length_is_maximum_of_estimate_and_position() {
        let mut progress = Progress::new();
        for (estimated_entries, expected) in [(0, (2, None)), (5, (4, Some(5))), (5, (6, Some(6)))]
        {
            let entries = vec![Entry::default(); 2];
            progress.advance(&ExportResponse { entries, estimated_entries, ..Default::default() });
            assert_eq!((progress.bar.position(), progress.bar.length()), expected);
        }
    }
}
