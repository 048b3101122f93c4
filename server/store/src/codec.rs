//! tonic's prost codec, except that a Commit's writes and a Renew's renewals are counted before they are decoded.
//!
//! An empty write takes 2 bytes on the wire and about 80 in memory, so the request size limit alone
//! does not limit memory.

use std::{any::TypeId, marker::PhantomData};

use prost::{Message, bytes::Buf};
use raincheck_proto::store::{CommitRequest, RenewRequest};
use raincheck_store_common::limits::MAX_WRITES;
use tonic::{
    Status,
    codec::{Codec, DecodeBuf, Decoder},
};
use tonic_prost::{ProstDecoder, ProstEncoder};

#[derive(Default)]
pub(crate) struct StoreCodec<T, U>(PhantomData<(T, U)>);

pub(crate) struct StoreDecoder<U>(ProstDecoder<U>);

/// Decodes only the number of writes in a [`CommitRequest`] or a [`RenewRequest`], without allocating.
#[derive(Message)]
struct CommitOutline {
    #[prost(message, repeated, tag = "1")]
    writes: Vec<()>,
}

impl<T: Message + 'static, U: Message + Default + 'static> Codec for StoreCodec<T, U> {
    type Encode = T;
    type Decode = U;
    type Encoder = ProstEncoder<T>;
    type Decoder = StoreDecoder<U>;

    fn encoder(&mut self) -> Self::Encoder {
        ProstEncoder::default()
    }

    fn decoder(&mut self) -> Self::Decoder {
        StoreDecoder(ProstDecoder::default())
    }
}

impl<U: Message + Default + 'static> Decoder for StoreDecoder<U> {
    type Item = U;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<U>, Status> {
        if TypeId::of::<U>() == TypeId::of::<CommitRequest>() {
            // tonic buffers a message contiguously, so `chunk` returns all of it.
            check_write_count("writes", buffer.chunk())?;
        } else if TypeId::of::<U>() == TypeId::of::<RenewRequest>() {
            check_write_count("renewals", buffer.chunk())?;
        }
        self.0.decode(buffer)
    }
}

fn check_write_count(field: &str, commit: &[u8]) -> Result<(), Status> {
    let mut outline = CommitOutline::default();
    // The full decoding reports malformed input, but first allocates every write that precedes it.
    let _ = outline.merge(commit);
    match outline.writes.len() {
        ..=MAX_WRITES => Ok(()),
        count => Err(Status::invalid_argument(format!(
            "{field} is {count} items long; the limit is {MAX_WRITES}"
        ))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn write_count_limit_applies_before_malformed_suffix() {
        let empty_writes = |count| [0x0a, 0].repeat(count);
        assert!(check_write_count("writes", &empty_writes(1000)).is_ok());
        assert!(check_write_count("writes", &[empty_writes(1001), vec![0xff]].concat()).is_err());
    }
}
