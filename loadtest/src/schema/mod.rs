//! Loads a service's schema from `.proto` files or a descriptor set, and looks up its methods.

mod editions;
mod files;
mod link;
mod pool;

use std::{fmt::Write, fs, path::Path};

use anyhow::{Context, Result, bail, ensure};
pub(crate) use files::compile;
pub(crate) use link::Files;
use prost::Message;
use prost_reflect::{DescriptorPool, MethodDescriptor};
use raincheck_wire::text::escape_control_characters;

use crate::text;

/// Loads a file written by `protoc --descriptor_set_out` or `buf build`.
pub(crate) fn read_descriptor_set(path: &Path) -> Result<DescriptorPool> {
    let name = path.display().to_string();
    decode_descriptor_set(&fs::read(path).with_context(|| format!("cannot read {name}"))?, &name)
}

/// Decodes a descriptor set. `name` identifies it in errors.
pub(crate) fn decode_descriptor_set(bytes: &[u8], name: &str) -> Result<DescriptorPool> {
    #[derive(Message)]
    struct Set {
        #[prost(bytes = "vec", repeated, tag = "1")]
        files: Vec<Vec<u8>>,
    }
    let decode = |set: Set| set.files.iter().map(|file| editions::decode(file).ok()).collect();
    let decoded: Option<Vec<_>> =
        Set::decode(bytes).ok().filter(|set| !set.files.is_empty()).and_then(decode);
    let decoded = decoded.with_context(|| {
        format!("{name} is not a descriptor set; pass a .proto file with --proto")
    })?;
    let mut files = Files::default();
    decoded.into_iter().try_for_each(|file| files.add_decoded(file)).context(name.to_owned())?;
    files.link().with_context(|| format!("cannot use {name}; was it built with --include_imports?"))
}

/// Splits `package.Service/Method`, or `package.Service.Method`.
pub(crate) fn split_call(call: &str) -> (&str, &str) {
    let call = call.trim_start_matches(['/', '.']);
    call.rsplit_once('/').or_else(|| call.rsplit_once('.')).unwrap_or(("", call))
}

/// `package.Service/Method`.
pub(crate) fn method_name(method: &MethodDescriptor) -> String {
    format!("{}/{}", method.parent_service().full_name(), method.name())
}

pub(crate) fn find_method(pool: &DescriptorPool, call: &str) -> Result<MethodDescriptor> {
    let (service, name) = split_call(call);
    let service = pool.get_service_by_name(service);
    if let Some(method) =
        service.and_then(|service| service.methods().find(|method| method.name() == name))
    {
        return Ok(method);
    }
    let all: Vec<String> = collect_methods(pool).iter().map(method_name).collect();
    ensure!(!all.is_empty(), "there is no method {call}; the schema defines no service");
    let same_name = all.iter().find(|known| split_call(known).1 == name);
    let hint = same_name.map_or_else(
        || text::suggest_correction(call, &all),
        |known| format!("did you mean {known}?"),
    );
    bail!("there is no method {call}; {hint}")
}

/// Lists the methods with their signatures, one per line.
pub(crate) fn list_methods(pool: &DescriptorPool) -> Result<String> {
    let stream = |streams| if streams { "stream " } else { "" };
    let mut list = String::new();
    for method in collect_methods(pool) {
        let line = format!(
            "{}  ({}{}) returns ({}{})",
            method_name(&method),
            stream(method.is_client_streaming()),
            method.input().full_name(),
            stream(method.is_server_streaming()),
            method.output().full_name(),
        );
        writeln!(list, "{}", escape_control_characters(&line))?;
    }
    ensure!(!list.is_empty(), "the schema has no methods");
    Ok(list)
}

fn collect_methods(pool: &DescriptorPool) -> Vec<MethodDescriptor> {
    let mut services: Vec<_> = pool.services().collect();
    services.sort_by(|left, right| left.full_name().cmp(right.full_name()));
    services.iter().flat_map(|service| service.methods()).collect()
}
