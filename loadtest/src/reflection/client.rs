//! A client for versions v1 and v1alpha of the reflection protocol.

use std::{collections::BTreeSet, time::Duration};

use anyhow::{Context, Result, anyhow, bail};
use http::HeaderMap;
use prost::Message;
use prost_reflect::DescriptorPool;
use raincheck_wire::{
    connect::{Connection, Connector, RequestHead},
    status::{Code, code_name},
};
use tonic_reflection::pb::v1::{
    ServerReflectionRequest, server_reflection_request::MessageRequest,
};
use tracing::debug;

use super::{
    call::{CallResult, fetch_first_response},
    response::{get_encoded_files, get_error, into_service_names},
};
use crate::{
    expression::Scope,
    request::{CallSeed, Metadata, frame_message},
    schema::Files,
    text,
};

const TIMEOUT: Duration = Duration::from_secs(20);
const MAX_BYTES: usize = 64 << 20;

pub(crate) struct ReflectionClient<'a> {
    connection: Connection,
    metadata: &'a Metadata,
    version: &'static str,
    remaining_bytes: usize,
    files: Files,
}

impl<'a> ReflectionClient<'a> {
    /// Fetches `services` and `symbols` with their dependencies. If `services` is empty or names a
    /// service that the server lacks, fetches every service, in order to list them or suggest one.
    pub(crate) async fn fetch(
        connector: &Connector,
        metadata: &'a Metadata,
        services: &[&str],
        symbols: BTreeSet<String>,
    ) -> Result<DescriptorPool> {
        let connection = connector.connect().await?;
        let files = Files::default();
        let client =
            Self { connection, metadata, version: "v1", remaining_bytes: MAX_BYTES, files };
        let pool =
            tokio::time::timeout(TIMEOUT, client.fetch_dependencies(services, symbols)).await;
        pool.unwrap_or_else(|_| Err(anyhow!("no response within {TIMEOUT:?}")))
            .context("cannot get the schema by reflection; pass --proto or --protoset")
    }

    async fn fetch_dependencies(
        mut self,
        services: &[&str],
        symbols: BTreeSet<String>,
    ) -> Result<DescriptorPool> {
        let list = MessageRequest::ListServices("*".into());
        let mut listed = self.send_request(&list).await?;
        if matches!(listed, Err((Code::Unimplemented, _))) {
            debug!("reflection v1 is unimplemented, trying v1alpha");
            self.version = "v1alpha";
            listed = self.send_request(&list).await?;
        }
        let listed = match listed {
            Ok(response) => into_service_names(response),
            Err((Code::Unimplemented, _)) => bail!("the server does not support reflection"),
            Err((code, message)) => bail!("the server returned {}: {message}", code_name(code)),
        };
        for symbol in services.iter().copied().chain(symbols.iter().map(String::as_str)) {
            if let Some(cause) = self.fetch_symbol(symbol).await?
                && listed.iter().any(|service| service == symbol)
            {
                bail!(
                    "the server lists {symbol}, but the request for its schema failed with {cause}"
                );
            }
        }
        if services.is_empty() || !services.iter().all(|service| self.files.defines(service)) {
            for service in listed {
                self.fetch_symbol(&service).await?;
            }
        }
        let mut requested_files = BTreeSet::new();
        let mut requested_types = BTreeSet::new();
        loop {
            let imports = self.files.missing_imports();
            let types = self.files.missing_types();
            let imports = &imports - &requested_files;
            let types = &types - &requested_types;
            if imports.is_empty() && types.is_empty() {
                return self.files.link();
            }
            for name in &imports {
                self.fetch_files(MessageRequest::FileByFilename(name.clone())).await?;
            }
            for symbol in &types {
                self.fetch_symbol(symbol).await?;
            }
            requested_files.extend(imports);
            requested_types.extend(types);
        }
    }

    async fn fetch_symbol(&mut self, symbol: &str) -> Result<Option<String>> {
        if self.files.defines(symbol) {
            return Ok(None);
        }
        self.fetch_files(MessageRequest::FileContainingSymbol(symbol.into())).await
    }

    /// A file that the server lacks may not be needed, so that case returns the server's status as
    /// text instead of failing.
    async fn fetch_files(&mut self, query: MessageRequest) -> Result<Option<String>> {
        match self.send_request(&query).await? {
            Ok(response) => get_encoded_files(&response)
                .iter()
                .try_for_each(|file| self.files.add(file))
                .map(|()| None),
            Err((code @ (Code::NotFound | Code::Unknown), message)) => {
                Ok(Some(format!("{}: {message}", code_name(code))))
            }
            Err((code, message)) => bail!("the server returned {}: {message}", code_name(code)),
        }
    }

    /// Sends each request on its own stream, because some servers end the stream on any error.
    async fn send_request(&mut self, query: &MessageRequest) -> Result<CallResult> {
        let reflection_request =
            ServerReflectionRequest { host: String::new(), message_request: Some(query.clone()) };
        let path =
            format!("/grpc.reflection.{}.ServerReflection/ServerReflectionInfo", self.version);
        let mut templated = HeaderMap::new();
        let call_seed = CallSeed { seed: fastrand::u64(..), ..CallSeed::default() };
        // An entry that reads a CSV row, a variable or the method's name has no value here.
        let _ = self.metadata.add_templated(call_seed.into(), &Scope::default(), &mut templated);
        let headers = &self.metadata.build_constant_headers();
        let head = RequestHead {
            path: &path,
            headers,
            attempt_headers: &templated,
            user_agent: None,
            cache_index: None,
        };
        let request = frame_message(0, None, |out| Ok(reflection_request.encode(out)?))?;
        let result =
            fetch_first_response(&mut self.connection, head, request, &mut self.remaining_bytes);
        let result = result.await?.and_then(|response| match get_error(&response) {
            Some((code, message)) => Err((code, message.into())),
            None => Ok(response),
        });
        Ok(result.map_err(|(code, message)| {
            (code, text::truncate_text(&self.metadata.redact(&message), 200))
        }))
    }
}
