//! Decodes reflection responses. The messages of v1 and v1alpha have the same wire format.

use anyhow::{Result, ensure};
use prost::Message;
use raincheck_wire::{framing::PREFIX_BYTES, status::Code};
use tonic_reflection::pb::v1::{
    ServerReflectionResponse, server_reflection_response::MessageResponse,
};

/// Decodes the first message of a response `body`. Returns `None` until that message is complete.
pub(crate) fn decode_first_response(body: &[u8]) -> Result<Option<ServerReflectionResponse>> {
    if let Some((&[compressed, length @ ..], rest)) = body.split_first_chunk::<PREFIX_BYTES>()
        && let Some(message) = rest.get(..u32::from_be_bytes(length) as usize)
    {
        ensure!(compressed == 0, "the response is compressed, but no compression was requested");
        return Ok(Some(ServerReflectionResponse::decode(message)?));
    }
    Ok(None)
}

/// Returns the encoded `FileDescriptorProto`s of `response`, if it has any.
pub(crate) fn get_encoded_files(response: &ServerReflectionResponse) -> &[Vec<u8>] {
    match &response.message_response {
        Some(MessageResponse::FileDescriptorResponse(files)) => &files.file_descriptor_proto,
        _ => &[],
    }
}

pub(super) fn into_service_names(response: ServerReflectionResponse) -> Vec<String> {
    match response.message_response {
        Some(MessageResponse::ListServicesResponse(list)) => {
            list.service.into_iter().map(|service| service.name).collect()
        }
        _ => Vec::new(),
    }
}

/// Returns the status of an `ErrorResponse`. A code that is OK or undefined becomes `UNKNOWN`.
pub(crate) fn get_error(response: &ServerReflectionResponse) -> Option<(Code, &str)> {
    let Some(MessageResponse::ErrorResponse(error)) = &response.message_response else {
        return None;
    };
    let code = match Code::from_i32(error.error_code) {
        Code::Ok => Code::Unknown,
        code => code,
    };
    Some((code, &error.error_message))
}
