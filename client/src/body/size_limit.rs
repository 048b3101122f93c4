//! The service config's limits on the size of a message.

use raincheck_wire::framing::Scanner;
use tonic::Status;

pub(crate) struct SizeLimit {
    setting_name: &'static str,
    max_bytes: Option<u32>,
    scanner: Scanner,
}

impl SizeLimit {
    pub(crate) fn new(setting_name: &'static str, max_bytes: Option<u32>) -> Self {
        Self { setting_name, max_bytes, scanner: Scanner::default() }
    }

    /// Checks each message that begins in `chunk`, the next part of a body.
    pub(crate) fn check(&mut self, mut chunk: &[u8]) -> Result<(), Status> {
        let Some(max_bytes) = self.max_bytes else { return Ok(()) };
        while let Some(message_bytes) = self.scanner.next_length(&mut chunk) {
            if message_bytes > max_bytes {
                return Err(Status::resource_exhausted(format!(
                    "message size of {message_bytes} bytes exceeds {} of {max_bytes}",
                    self.setting_name
                )));
            }
        }
        Ok(())
    }
}
