use std::{env, fs};

use bytes::BytesMut;
use serde_json::Value;

use super::*;
use crate::{
    error::{ConnectionError, ErrorCode},
    field_buffer::FieldBuffer,
};

type Fields = Vec<(Vec<u8>, Vec<u8>)>;

fn decode_fields(decoder: &mut Decoder, encoded: &[u8]) -> Result<Fields, ConnectionError> {
    let limits = DecodeLimits { max_list_bytes: usize::MAX, max_literal_bytes: usize::MAX };
    let mut buffer = FieldBuffer::default();
    let block = decoder.decode_block(encoded, limits, &mut buffer)?.unwrap();
    let fields = buffer.get(block).classified_fields();
    Ok(fields.map(|(_, field)| (field.name.into(), field.value.into())).collect())
}

#[test]
#[ignore = "needs HPACK_TEST_CASES, the path of the hpack-test-case data"]
fn decoder_reads_blocks_of_other_encoders() {
    let encoders = fs::read_dir(env::var("HPACK_TEST_CASES").unwrap()).unwrap();
    let directories = encoders.map(|entry| entry.unwrap().path()).filter(|path| path.is_dir());
    let mut block_count = 0;
    for story in directories.flat_map(|directory| fs::read_dir(directory).unwrap()) {
        let path = story.unwrap().path();
        let story: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        let mut decoder = Decoder::new();
        for case in story["cases"].as_array().unwrap() {
            let digits = case["wire"].as_str().unwrap().as_bytes().chunks(2);
            let parse_byte = |pair| u8::from_str_radix(str::from_utf8(pair).unwrap(), 16).unwrap();
            let encoded: Vec<_> = digits.map(parse_byte).collect();
            let headers = case["headers"].as_array().unwrap().iter();
            let expected: Fields = headers
                .flat_map(|header| header.as_object().unwrap())
                .map(|(name, value)| (name.as_str().into(), value.as_str().unwrap().into()))
                .collect();
            assert_eq!(decode_fields(&mut decoder, &encoded), Ok(expected), "{}", path.display());
            block_count += 1;
        }
    }
    println!("decoded {block_count} blocks");
    assert!(block_count > 0);
}

#[test]
fn encoder_and_decoder_stay_in_step_through_table_size_changes() {
    let mut random = fastrand::Rng::with_seed(3);
    let mut encoder = Encoder::new();
    let mut decoder = Decoder::new();
    for _ in 0..5000 {
        while random.u8(..10) == 0 {
            encoder.set_peer_table_size([0, 100, 1000, 4096, u32::MAX][random.usize(..5)]);
        }
        let mut generate_field = |_| {
            let name = [":status", ":path", "a", "grpc-status"][random.usize(..4)];
            let value = ["200", "/", "v"][random.usize(..3)].repeat(1 << random.u8(..11));
            (name.into(), value.into())
        };
        let expected: Fields = (0..6).map(&mut generate_field).collect();
        let fields = expected.iter().map(|(name, value)| match random.u8(..6) {
            0 => OutgoingField::literal(name, value),
            1 => OutgoingField::sensitive(name, value),
            _ => OutgoingField::indexed(name, value),
        });
        let mut encoded = BytesMut::new();
        encoder.encode_block(fields, &mut encoded);
        assert_eq!(decode_fields(&mut decoder, &encoded), Ok(expected));
    }
}

#[test]
fn encoder_indexes_only_fields_marked_indexed() {
    for (field, expected_bytes) in [
        (OutgoingField::indexed("name", "value"), 1),
        (OutgoingField::literal("name", "value"), 12),
        (OutgoingField::sensitive("name", "value"), 12),
    ] {
        let mut encoder = Encoder::new();
        encoder.encode_block([field], &mut BytesMut::new());
        let mut encoded = BytesMut::new();
        encoder.encode_block([field], &mut encoded);
        assert_eq!(encoded.len(), expected_bytes);
    }
}

#[test]
fn decoder_rejects_invalid_blocks() {
    for encoded in [
        &b"\x80"[..],
        b"\xbe",
        b"\x7e\x01v",
        b"\xff\xff\xff\xff\xff\x7f",
        b"\xff\x80\x80\x80\x80\x80\x00",
        b"\x00\x05name",
        b"\x82\x20",
        b"\x3f\xe2\x1f",
        // Huffman padding of zeros, padding of 8 bits, and EOS.
        b"\x01\x81\x00",
        b"\x01\x81\xff",
        b"\x01\x84\xff\xff\xff\xff",
    ] {
        let error = decode_fields(&mut Decoder::new(), encoded).unwrap_err();
        assert_eq!(error.code, ErrorCode::COMPRESSION_ERROR, "{encoded:x?}");
    }
}
