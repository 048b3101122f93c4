//! Checks each request against its principal's permissions. Without authentication there is no
//! principal, and every request is allowed.

use raincheck_auth::Principal;
use raincheck_proto::store::write::Kind;
use tonic::{Request, Status};

use crate::{
    idempotency::format_record_id,
    write_method::WriteMethod,
    write_request::{get_key, is_read},
};

/// Checks that the principal may read `key`, which may be a prefix. A prefix that exceeds its
/// permissions is refused rather than filtered, so that no listing or backup is silently partial.
pub(crate) fn check_read<T>(request: &Request<T>, key: &str) -> Result<(), Status> {
    match request.extensions().get::<Principal>() {
        Some(principal) if !principal.may_read(key) => {
            Err(Status::permission_denied(format_denial(principal, "read")))
        }
        _ => Ok(()),
    }
}

/// Returns the id prefix of the idempotency records that the principal may export. A record holds a
/// write's results, for any keys, so only a principal that may read every key gets other
/// principals' records.
pub(crate) fn get_record_id_prefix<T>(request: &Request<T>) -> Vec<u8> {
    match request.extensions().get::<Principal>() {
        Some(principal) if !principal.may_read("") => {
            format_record_id(principal.caller().name(), b"")
        }
        _ => Vec::new(),
    }
}

pub(crate) fn check_writes(
    principal: Option<&Principal>,
    method: WriteMethod,
    writes: &[Kind],
) -> Result<(), Status> {
    let Some(principal) = principal else { return Ok(()) };
    let denied = writes.iter().enumerate().find_map(|(index, write)| match is_read(write) {
        true => (!principal.may_read(get_key(write))).then_some((index, "read")),
        false => (!principal.may_write(get_key(write))).then_some((index, "write")),
    });
    let Some((index, verb)) = denied else { return Ok(()) };
    Err(Status::permission_denied(match method {
        WriteMethod::Single | WriteMethod::Lock => format_denial(principal, verb),
        WriteMethod::Renew => format!("renewals[{index}]: {}", format_denial(principal, verb)),
        WriteMethod::Commit => format!("writes[{index}]: {}", format_denial(principal, verb)),
    }))
}

fn format_denial(principal: &Principal, verb: &str) -> String {
    format!("the principal {:?} may not {verb} this key or prefix", principal.caller().name())
}
