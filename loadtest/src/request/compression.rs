//! Frames and unframes a message, compressed or not.

use std::{
    borrow::Cow,
    io::{Read, Write},
};

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use raincheck_wire::framing::{PREFIX_BYTES, encode_prefix};

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub(crate) enum Compression {
    Gzip,
    Zstd,
}

impl Compression {
    /// The value of the `grpc-encoding` header.
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Gzip => "gzip",
            Self::Zstd => "zstd",
        }
    }

    fn compress(self, message: &[u8], out: &mut Vec<u8>) -> std::io::Result<()> {
        match self {
            Self::Gzip => {
                let mut gzip = flate2::write::GzEncoder::new(out, flate2::Compression::fast());
                gzip.write_all(message)?;
                gzip.try_finish()
            }
            Self::Zstd => out.write_all(&zstd::bulk::compress(message, 1)?),
        }
    }
}

/// Frames the message that `write` appends. `size_hint` is its estimated size in bytes.
pub(crate) fn frame_message(
    size_hint: usize,
    compression: Option<Compression>,
    write: impl FnOnce(&mut Vec<u8>) -> Result<()>,
) -> Result<Bytes> {
    let mut framed = Vec::with_capacity(PREFIX_BYTES + size_hint);
    framed.extend([0; PREFIX_BYTES]);
    write(&mut framed)?;
    if let Some(compression) = compression {
        let mut compressed = vec![0; PREFIX_BYTES];
        compression.compress(&framed[PREFIX_BYTES..], &mut compressed)?;
        framed = compressed;
    }
    let length = u32::try_from(framed.len() - PREFIX_BYTES).context("the message exceeds 4 GiB")?;
    framed[..PREFIX_BYTES].copy_from_slice(&encode_prefix(length, compression.is_some()));
    Ok(framed.into())
}

/// Returns the content of one framed message, which may have at most `max_bytes` if decompressed.
pub(crate) fn unframe_message(framed: &[u8], max_bytes: usize) -> Result<Cow<'_, [u8]>> {
    let (prefix, message) = framed.split_at(PREFIX_BYTES);
    // The magic number identifies the format, so the response's headers need not be parsed.
    let decoder: Box<dyn Read> = match message {
        _ if prefix[0] == 0 => return Ok(message.into()),
        [] => return Ok(message.into()),
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(message)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] => Box::new(zstd::Decoder::with_buffer(message)?),
        _ => bail!("the message is compressed, but with neither gzip nor zstd"),
    };
    let mut content = Vec::new();
    let size = decoder.take((max_bytes as u64).saturating_add(1)).read_to_end(&mut content);
    ensure!(
        size.context("cannot decompress the message")? <= max_bytes,
        "the decompressed message exceeds --max-recv-message-size of {max_bytes} bytes"
    );
    Ok(content.into())
}
