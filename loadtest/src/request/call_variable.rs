//! ghz's template variables that describe the call.

use std::{
    io::Write,
    time::{SystemTime, UNIX_EPOCH},
};

use anyhow::Result;

use super::call_seed::CallInputs;
use crate::expression::Scope;

#[derive(Clone, Copy, Debug)]
pub(super) enum CallVariable {
    WorkerId,
    FullyQualifiedName,
    MethodName,
    ServiceName,
    InputName,
    OutputName,
    IsClientStreaming,
    IsServerStreaming,
    Timestamp,
    /// The Unix time, in units of this many nanoseconds.
    UnixTime(u32),
}

impl CallVariable {
    pub(super) const NAMED: [(&str, Self); 12] = [
        (".WorkerID", Self::WorkerId),
        (".FullyQualifiedName", Self::FullyQualifiedName),
        (".MethodName", Self::MethodName),
        (".ServiceName", Self::ServiceName),
        (".InputName", Self::InputName),
        (".OutputName", Self::OutputName),
        (".IsClientStreaming", Self::IsClientStreaming),
        (".IsServerStreaming", Self::IsServerStreaming),
        (".Timestamp", Self::Timestamp),
        (".TimestampUnix", Self::UnixTime(1_000_000_000)),
        (".TimestampUnixMilli", Self::UnixTime(1_000_000)),
        (".TimestampUnixNano", Self::UnixTime(1)),
    ];

    pub(super) fn from_name(name: &str) -> Option<Self> {
        Self::NAMED.iter().find(|(known, _)| *known == name).map(|(_, variable)| *variable)
    }

    pub(super) fn render(self, call: &CallInputs, scope: &Scope, out: &mut Vec<u8>) -> Result<()> {
        let method = || scope.get_method();
        Ok(match self {
            Self::WorkerId => write!(out, "g{}c{}", call.call_key, call.thread_index),
            Self::FullyQualifiedName => write!(out, "{}", method()?.full_name()),
            Self::MethodName => write!(out, "{}", method()?.name()),
            Self::ServiceName => write!(out, "{}", method()?.parent_service().name()),
            Self::InputName => write!(out, "{}", method()?.input().name()),
            Self::OutputName => write!(out, "{}", method()?.output().name()),
            Self::IsClientStreaming => write!(out, "{}", method()?.is_client_streaming()),
            Self::IsServerStreaming => write!(out, "{}", method()?.is_server_streaming()),
            Self::Timestamp => {
                write!(out, "{}", humantime::format_rfc3339_seconds(SystemTime::now()))
            }
            Self::UnixTime(unit_nanos) => {
                write!(out, "{}", UNIX_EPOCH.elapsed()?.as_nanos() / u128::from(unit_nanos))
            }
        }?)
    }
}
