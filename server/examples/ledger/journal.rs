//! An append-only file of lines with group commit: one sync covers every line that was queued
//! during the previous sync, and releases their holds.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Write},
    path::Path,
    sync::Mutex,
};

use raincheck::{Batcher, Hold};
use tonic::Status;

pub(crate) struct Journal {
    batcher: Batcher<String, Hold>,
    /// Locked while a line is submitted, so that line numbers follow the order in the file.
    line_count: Mutex<u64>,
}

impl Journal {
    pub(crate) fn open(path: &Path) -> io::Result<Self> {
        let mut file = File::options().create(true).read(true).append(true).open(path)?;
        // A second process would issue the same numbers.
        file.try_lock()?;
        let line_count = recover_lines(&file)?;
        // The directory entry of a new file must be durable too.
        File::open(path.canonicalize()?.parent().expect("a file has a directory"))?.sync_all()?;
        Self::start(line_count, move |text| {
            file.write_all(text.as_bytes())?;
            file.sync_data()
        })
    }

    /// `write_and_sync` is given the text of each batch, on the journal's own thread.
    pub(crate) fn start(
        line_count: u64,
        mut write_and_sync: impl FnMut(String) -> io::Result<()> + Send + 'static,
    ) -> io::Result<Self> {
        let mut state = Ok(());
        // A line already has its number, so it must be written even if its call is cancelled.
        let builder = Batcher::builder("journal").skip_cancelled(false);
        let batcher = builder.start_blocking(move |lines: Vec<String>| {
            // An error is final: the kernel may have discarded the dirty pages, so a later
            // successful sync would not make them durable.
            if state.is_ok() {
                state = write_and_sync(lines.concat())
                    .map_err(|error| Status::unknown(error.to_string()));
            }
            Ok(vec![state.clone(); lines.len()])
        })?;
        Ok(Self { batcher, line_count: Mutex::new(line_count) })
    }

    /// Returns the line's number immediately, and releases `hold` when the line is synced.
    pub(crate) fn append(&self, text: String, hold: Hold) -> u64 {
        let line = format!("{text:?}\n");
        let byte_count = line.len();
        let mut line_count = self.line_count.lock().expect("nothing panics under this lock");
        let number = *line_count;
        // A refusal fails the call through `hold`, so its client never sees `number`.
        if self.batcher.submit(line, byte_count, hold.named("sync")).is_ok() {
            *line_count += 1;
        }
        number
    }
}

/// Counts the complete lines of `file`, and truncates a partial last one, which no receipt covers.
fn recover_lines(file: &File) -> io::Result<u64> {
    let mut reader = BufReader::new(file);
    let mut line = Vec::new();
    let mut line_count = 0;
    let mut byte_count = 0;
    while reader.read_until(b'\n', &mut line)? > 0 && line.ends_with(b"\n") {
        line_count += 1;
        byte_count += line.len() as u64;
        line.clear();
    }
    file.set_len(byte_count)?;
    Ok(line_count)
}
