//! Checks that a field block is a well-formed request, response or trailer section (RFC 9113,
//! sections 8.1 to 8.5).

use crate::{
    error::StreamError,
    field_buffer::FieldBlock,
    field_class::{FieldClass, Pseudo},
};

/// The fields of a block that the protocol interprets.
#[derive(Default)]
struct Summary<'a> {
    pseudo_values: [Option<&'a [u8]>; Pseudo::COUNT],
    host: Option<&'a [u8]>,
    content_length: Option<u64>,
    has_untrimmed_value: bool,
}

pub(crate) struct ResponseHead {
    pub(crate) status: u16,
    pub(crate) content_length: Option<u64>,
}

/// Returns the request's `content-length`.
pub(crate) fn validate_request(
    block: FieldBlock<'_>,
    is_strict: bool,
) -> Result<Option<u64>, StreamError> {
    let summary = summarize_block(block)?;
    let [method, scheme, authority, path, status] = summary.pseudo_values;
    require(
        !(is_strict && summary.has_untrimmed_value),
        "a field value starts or ends with white space",
    )?;
    require(status.is_none(), "a request has :status")?;
    require(method.is_some_and(|method| !method.is_empty()), "a request has no :method")?;
    if method == Some(b"CONNECT") {
        let is_valid = authority.is_some() && scheme.is_none() && path.is_none();
        require(is_valid, "CONNECT must have :authority, and neither :scheme nor :path")?;
    } else {
        require(scheme.is_some(), "a request has no :scheme")?;
        let is_asterisk_form = method == Some(b"OPTIONS") && path == Some(b"*");
        let is_origin_form = path.is_some_and(|path| path.starts_with(b"/"));
        require(is_origin_form || is_asterisk_form, ":path is missing or does not start with /")?;
    }
    if is_strict && let Some((authority, host)) = authority.zip(summary.host) {
        require(authority.eq_ignore_ascii_case(host), "host differs from :authority")?;
    }
    Ok(summary.content_length)
}

pub(crate) fn validate_response(block: FieldBlock<'_>) -> Result<ResponseHead, StreamError> {
    let summary = summarize_block(block)?;
    let [None, None, None, None, Some(status)] = summary.pseudo_values else {
        return Err(StreamError::protocol(
            "a response must have :status as its only pseudo-header",
        ));
    };
    match parse_digits(status) {
        Some(code @ (100 | 102..)) if status.len() == 3 => {
            Ok(ResponseHead { status: code as u16, content_length: summary.content_length })
        }
        _ => Err(StreamError::protocol(":status is not a valid status code")),
    }
}

pub(crate) fn validate_trailers(block: FieldBlock<'_>) -> Result<(), StreamError> {
    let pseudo_values = summarize_block(block)?.pseudo_values;
    require(pseudo_values.iter().all(Option::is_none), "trailers have a pseudo-header")
}

fn summarize_block(block: FieldBlock<'_>) -> Result<Summary<'_>, StreamError> {
    let mut summary = Summary::default();
    let mut has_regular_field = false;
    for (class, field) in block.classified_fields() {
        match class {
            FieldClass::Pseudo(pseudo) => {
                require(!has_regular_field, "a pseudo-header follows a regular field")?;
                let previous = summary.pseudo_values[pseudo as usize].replace(field.value);
                require(previous.is_none(), "a pseudo-header is repeated")?;
                continue;
            }
            FieldClass::Regular => {}
            FieldClass::Untrimmed => summary.has_untrimmed_value = true,
            FieldClass::Host => {
                require(summary.host.replace(field.value).is_none(), "host is repeated")?;
            }
            FieldClass::ContentLength => {
                let length = parse_digits(field.value);
                let is_consistent =
                    summary.content_length.is_none_or(|known| Some(known) == length);
                require(length.is_some() && is_consistent, "content-length is invalid")?;
                summary.content_length = length;
            }
            FieldClass::InvalidName => require(false, "a field name is invalid")?,
            FieldClass::InvalidValue => require(false, "a field value is invalid")?,
            FieldClass::ConnectionSpecific => require(false, "a field is connection-specific")?,
        }
        has_regular_field = true;
    }
    Ok(summary)
}

/// Unlike `str::parse`, accepts no sign.
fn parse_digits(text: &[u8]) -> Option<u64> {
    str::from_utf8(text).ok().filter(|text| !text.starts_with('+'))?.parse().ok()
}

fn require(condition: bool, reason: &'static str) -> Result<(), StreamError> {
    if condition { Ok(()) } else { Err(StreamError::protocol(reason)) }
}
