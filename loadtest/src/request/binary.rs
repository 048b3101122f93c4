//! Requests that are already encoded: one message, or several that are each prefixed by a length.

use anyhow::{Context, Result};
use prost_reflect::{DynamicMessage, MessageDescriptor};

pub(crate) struct BinaryData {
    pub(crate) bytes: Vec<u8>,
    /// Names the data in errors.
    pub(crate) origin: String,
}

impl BinaryData {
    /// Returns the messages. As in ghz, data that is valid in both formats is length-prefixed.
    pub(super) fn split_messages(&self, descriptor: &MessageDescriptor) -> Result<Vec<&[u8]>> {
        let decode = |message: &[u8]| DynamicMessage::decode(descriptor.clone(), message);
        if let Some(messages) = split_length_prefixed(&self.bytes)
            && messages.iter().all(|message| decode(message).is_ok())
        {
            return Ok(messages);
        }
        decode(&self.bytes).with_context(|| {
            format!(
                "{} is neither one {} nor a list of them with length prefixes",
                self.origin,
                descriptor.full_name()
            )
        })?;
        Ok(vec![&self.bytes])
    }
}

fn split_length_prefixed(mut bytes: &[u8]) -> Option<Vec<&[u8]>> {
    let mut messages = Vec::new();
    loop {
        let length = prost::decode_length_delimiter(&mut bytes).ok()?;
        messages.push(bytes.split_off(..length)?);
        if bytes.is_empty() {
            return Some(messages);
        }
    }
}
