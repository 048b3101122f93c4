//! The backup file format: the messages of one Export, framed so that truncation and corruption are
//! detected.
//!
//! The line `raincheck backup 1` is followed by frames: a 32-bit length, that many bytes and their
//! 64-bit XXH3 checksum, all big-endian. Each checksum is seeded with the previous one, which
//! detects missing and reordered frames. The last frame is empty; every other frame is an
//! `ExportResponse`.

use std::{
    fs::File,
    io::{self, BufReader, Read, Write},
    path::Path,
};

use prost::{Message, bytes::Bytes};
use raincheck_proto::store::ExportResponse;
use xxhash_rust::xxh3::xxh3_64_with_seed;

const MAGIC: &[u8; 19] = b"raincheck backup 1\n";

const ZSTD_MAGIC: [u8; 4] = zstd::zstd_safe::MAGICNUMBER.to_le_bytes();

/// Exceeds any Export message. Prevents a corrupt length field from exhausting memory.
const MAX_FRAME_BYTES: usize = 8 << 20;

/// Why a backup cannot be read.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The file does not start with the backup header.
    #[error("the file is not a backup from raincheck-cli export")]
    NotABackup,
    /// The file starts with a Zstandard frame, and was not opened as a compressed one.
    #[error("the file is compressed; its name must end in .zst, or decompress it with zstd -d")]
    Compressed,
    /// The file ends before its final frame.
    #[error("the backup is truncated")]
    Truncated,
    /// The frame at this byte offset is invalid.
    #[error("the backup is corrupt after byte {0}")]
    Corrupt(u64),
    /// The file cannot be read.
    #[error(transparent)]
    Io(io::Error),
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        if error.kind() == io::ErrorKind::UnexpectedEof { Self::Truncated } else { Self::Io(error) }
    }
}

/// Whether the backup at `path` is compressed with Zstandard, according to its extension.
pub fn is_compressed(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "zst")
}

/// Opens the backup at `path` for a [`Reader`].
pub fn open_file(path: &Path) -> io::Result<Box<dyn Read + Send>> {
    let file = File::open(path)?;
    Ok(match is_compressed(path) {
        true => Box::new(zstd::Decoder::new(file)?),
        false => Box::new(BufReader::new(file)),
    })
}

/// Returns what remains of an exported `ttl_millis` after `age_millis`, or `None` if it has ended.
/// 0 means no expiry.
pub fn compute_remaining_ttl(ttl_millis: u64, age_millis: u64) -> Option<u64> {
    (ttl_millis == 0 || ttl_millis > age_millis).then(|| ttl_millis.saturating_sub(age_millis))
}

/// Writes a backup. Without a call to [`finish`](Self::finish), readers report it as truncated.
pub struct Writer<W> {
    sink: W,
    checksum: u64,
}

impl<W: Write> Writer<W> {
    /// Writes the backup header to `sink`.
    pub fn new(mut sink: W) -> io::Result<Self> {
        sink.write_all(MAGIC)?;
        Ok(Self { sink, checksum: 0 })
    }

    /// Appends one Export message.
    pub fn write(&mut self, message: &ExportResponse) -> io::Result<()> {
        match message.encode_to_vec() {
            // An empty frame marks the end of the backup, and an empty message carries no data.
            encoded if encoded.is_empty() => Ok(()),
            encoded => self.write_frame(&encoded),
        }
    }

    /// Writes the final frame, flushes the sink and returns it.
    pub fn finish(mut self) -> io::Result<W> {
        self.write_frame(&[])?;
        self.sink.flush()?;
        Ok(self.sink)
    }

    fn write_frame(&mut self, body: &[u8]) -> io::Result<()> {
        self.checksum = xxh3_64_with_seed(body, self.checksum);
        self.sink.write_all(&(body.len() as u32).to_be_bytes())?;
        self.sink.write_all(body)?;
        self.sink.write_all(&self.checksum.to_be_bytes())
    }
}

/// Reads a backup. It is verified as complete only once [`read`](Self::read) has returned `None`.
pub struct Reader<R> {
    source: R,
    checksum: u64,
    offset: u64,
}

impl<R: Read> Reader<R> {
    /// Reads and checks the backup header.
    pub fn new(mut source: R) -> Result<Self, Error> {
        let mut start = Vec::new();
        source.by_ref().take(MAGIC.len() as u64).read_to_end(&mut start)?;
        if start.starts_with(&ZSTD_MAGIC) {
            return Err(Error::Compressed);
        }
        if !MAGIC.starts_with(&start) {
            return Err(Error::NotABackup);
        }
        Ok(Self { source, checksum: 0, offset: MAGIC.len() as u64 })
    }

    /// Returns the next message, or `None` at the end of the backup.
    pub fn read(&mut self) -> Result<Option<ExportResponse>, Error> {
        let offset = self.offset;
        let body = Bytes::from(self.read_frame()?);
        if !body.is_empty() {
            return ExportResponse::decode(body).map(Some).map_err(|_| Error::Corrupt(offset));
        }
        match self.source.read(&mut [0])? {
            0 => Ok(None),
            _ => Err(Error::Corrupt(self.offset)),
        }
    }

    fn read_frame(&mut self) -> Result<Vec<u8>, Error> {
        let mut length = [0; 4];
        let mut checksum = [0; 8];
        self.source.read_exact(&mut length)?;
        let body_bytes = u32::from_be_bytes(length) as usize;
        if body_bytes > MAX_FRAME_BYTES {
            return Err(Error::Corrupt(self.offset));
        }
        let mut body = vec![0; body_bytes];
        self.source.read_exact(&mut body)?;
        self.source.read_exact(&mut checksum)?;
        self.checksum = xxh3_64_with_seed(&body, self.checksum);
        if self.checksum != u64::from_be_bytes(checksum) {
            return Err(Error::Corrupt(self.offset));
        }
        self.offset += (length.len() + body_bytes + checksum.len()) as u64;
        Ok(body)
    }
}

#[cfg(test)]
mod tests {
    use raincheck_proto::store::Entry;

    use super::*;

    fn read_all(file: &[u8]) -> Result<Vec<ExportResponse>, Error> {
        let mut reader = Reader::new(file)?;
        std::iter::from_fn(|| reader.read().transpose()).collect()
    }

    #[test]
    fn reader_detects_truncation_bit_flips_and_trailing_data() {
        let messages = ["a", "b"].map(|key| ExportResponse {
            entries: vec![Entry { key: key.into(), ..Entry::default() }],
            revision: 2,
            ..ExportResponse::default()
        });
        let mut writer = Writer::new(Vec::new()).unwrap();
        writer.write(&ExportResponse::default()).unwrap();
        messages.iter().for_each(|message| writer.write(message).unwrap());
        let file = writer.finish().unwrap();
        assert_eq!(read_all(&file).unwrap(), messages);

        for length in 0..file.len() {
            assert!(matches!(read_all(&file[..length]), Err(Error::Truncated)), "{length}");
        }
        for bit in 0..file.len() * 8 {
            let mut corrupt_file = file.clone();
            corrupt_file[bit / 8] ^= 1 << (bit % 8);
            assert!(read_all(&corrupt_file).is_err(), "{bit}");
        }
        assert!(read_all(&file.repeat(2)).is_err());
    }
}
