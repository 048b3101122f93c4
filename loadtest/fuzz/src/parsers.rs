//! Checks the small parsers, each against a reference model or its own encoder where one exists.

use std::{fs, iter, path::Path};

use http::{HeaderMap, HeaderName, HeaderValue};
use prost::{Message, encoding::bytes};
use raincheck::{Limits, Quota, Server};
use raincheck_client::ServiceConfig;
use raincheck_proto::store::{Entry, ExportResponse, FILE_DESCRIPTOR_SET};
use raincheck_store_common::backup::{Reader, Writer};
use raincheck_wire::{
    connect::Target,
    framing::{PREFIX_BYTES, Scanner, frame_message},
    idempotency,
    refusal::{self, Pushback},
    status, timeout, token, trace,
};

/// Uses `input` as the value of every header whose parser the client and the server share.
pub(crate) fn check_header(input: &[u8]) {
    if let Ok(duration) = timeout::parse(input) {
        assert_eq!(timeout::parse(timeout::encode(duration).as_bytes()), Ok(duration));
    }
    let _ = token::encode_bearer_header(&String::from_utf8_lossy(input));
    let Ok(value) = HeaderValue::from_bytes(input) else { return };
    let names = [
        idempotency::HEADER,
        refusal::PREVIOUS_ATTEMPTS,
        refusal::PUSHBACK,
        status::MESSAGE,
        status::STATUS,
        trace::TRACEPARENT,
        HeaderName::from_static("tracestate"),
    ];
    let headers: HeaderMap = names.into_iter().zip(iter::repeat(value)).collect();
    let _ = (idempotency::read(&headers), refusal::read_previous_attempts(&headers));
    assert!(Pushback::read(&headers).is_some() && status::read_code(&headers).is_some());
    assert_eq!(status::read_message(&headers).is_empty(), input.is_empty());
    if let Some(context) = trace::extract(&headers) {
        let mut reencoded = HeaderMap::new();
        trace::inject(&context, &mut reencoded);
        assert_eq!(
            trace::extract(&reencoded).and_then(|parsed| trace::trace_id(&parsed)),
            trace::trace_id(&context)
        );
    }
}

/// `input` is a response head for the client: an HTTP status, then one `name:value` line per
/// header.
pub(crate) fn check_response(input: &[u8]) {
    let mut lines = input.split(|byte| *byte == b'\n');
    let mut response = http::Response::new(());
    *response.status_mut() = lines.next().and_then(|line| line.try_into().ok()).unwrap_or_default();
    response.headers_mut().extend(lines.filter_map(|line| {
        let (name, value) = line.split_at(line.iter().position(|byte| *byte == b':')?);
        Some((HeaderName::from_bytes(name).ok()?, HeaderValue::from_bytes(&value[1..]).ok()?))
    }));
    raincheck_client::fuzz::response(response);
}

/// `input` is a one-byte chunk size, followed by a body.
pub(crate) fn check_framing(input: &[u8]) {
    let Some((&size, body)) = input.split_first() else { return };
    let mut expected = Vec::new();
    let mut offset = 0;
    while let Some(&[_, a, b, c, d]) = body.get(offset..offset + PREFIX_BYTES) {
        let length = u32::from_be_bytes([a, b, c, d]);
        expected.push(length);
        offset += PREFIX_BYTES + length as usize;
    }
    let mut scanner = Scanner::default();
    let mut actual = Vec::new();
    for mut chunk in body.chunks(usize::from(size) + 1) {
        actual.extend(iter::from_fn(|| scanner.next_length(&mut chunk)));
    }
    assert_eq!((actual, scanner.is_between_messages()), (expected, offset == body.len()));
}

pub(crate) fn check_target(input: &[u8]) {
    if let Ok(target) = String::from_utf8_lossy(input).parse::<Target>() {
        assert!(!target.authority().host().is_empty());
    }
}

pub(crate) fn check_quota(input: &[u8]) {
    let Ok(quota) = String::from_utf8_lossy(input).parse::<Quota>() else { return };
    assert_eq!(quota.to_string().parse::<Quota>().ok().as_ref(), Some(&quota));
    let limits = Limits { quotas: vec![quota], ..Limits::default() };
    Server::builder().control().set_limits(limits).expect("a quota that parses can be applied");
}

pub(crate) fn check_service_config(input: &[u8]) {
    let _ = ServiceConfig::from_json(&String::from_utf8_lossy(input));
}

pub(crate) fn check_as_file(input: &[u8], read: fn(&Path)) {
    let file = tempfile::NamedTempFile::new().expect("cannot create a temporary file");
    fs::write(&file, input).expect("cannot write the temporary file");
    read(file.path());
}

/// If `input` parses as a complete backup, encoding its messages again must reproduce it.
pub(crate) fn check_backup(input: &[u8]) {
    let Ok(mut reader) = Reader::new(input) else { return };
    if let Ok(messages) = iter::from_fn(|| reader.read().transpose()).collect::<Result<Vec<_>, _>>()
    {
        assert!(write_backup(&messages) == input, "a corrupt backup was accepted");
    }
}

pub(crate) fn backup_examples() -> Vec<Vec<u8>> {
    let entry = Entry { key: "a".into(), value: "b".into(), revision: 1, ttl_remaining_millis: 9 };
    let message = ExportResponse { entries: vec![entry], revision: 2, ..Default::default() };
    vec![write_backup(&[message.clone(), message])]
}

fn write_backup(messages: &[ExportResponse]) -> Vec<u8> {
    let write = || {
        let mut writer = Writer::new(Vec::new())?;
        messages.iter().try_for_each(|message| writer.write(message))?;
        writer.finish()
    };
    write().expect("writing to a Vec cannot fail")
}

pub(crate) fn reflection_response_examples() -> Vec<Vec<u8>> {
    // `FileDescriptorSet` and reflection's `FileDescriptorResponse` both store files in field 1.
    let mut response = Vec::new();
    bytes::encode(4, &FILE_DESCRIPTOR_SET.to_vec(), &mut response);
    vec![[&[255][..], &frame_message(&response, false)].concat()]
}

pub(crate) fn framed_message(message: &impl Message) -> Vec<u8> {
    frame_message(&message.encode_to_vec(), false)
}
