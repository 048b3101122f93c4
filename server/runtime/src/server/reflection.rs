//! Uses the services' protobuf descriptors to serve reflection and to list the methods.

use futures_util::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use prost::Message;
use prost_types::FileDescriptorSet;
use tonic::{Request, Response, Status, Streaming};
use tonic_reflection::{pb, server::Builder};

use super::router::Services;
use crate::error::Error;

const HEALTH_DESCRIPTOR_SET: &[u8] = tonic_health::pb::FILE_DESCRIPTOR_SET;

pub(super) const SERVICE_NAMES: [&str; 2] = [
    pb::v1::server_reflection_server::SERVICE_NAME,
    pb::v1alpha::server_reflection_server::SERVICE_NAME,
];

/// `tonic-reflection` ends its stream at the first unknown name, where the protocol has an error
/// response. So each request goes to it in a stream of its own.
struct Reflection<S>(S);

macro_rules! implement_reflection {
    ($version:ident) => {
        const _: () = {
            use pb::$version::{
                ErrorResponse, ServerReflectionRequest, ServerReflectionResponse,
                server_reflection_client::ServerReflectionClient,
                server_reflection_response::MessageResponse,
                server_reflection_server::{ServerReflection, ServerReflectionServer},
            };

            async fn respond<S: ServerReflection>(
                server: ServerReflectionServer<S>,
                request: ServerReflectionRequest,
            ) -> Result<ServerReflectionResponse, Status> {
                let mut client =
                    ServerReflectionClient::new(server).max_decoding_message_size(usize::MAX);
                let responses =
                    client.server_reflection_info(stream::iter([request.clone()])).await?;
                match responses.into_inner().message().await {
                    Ok(response) => {
                        response.ok_or_else(|| Status::internal("reflection has no response"))
                    }
                    Err(status) => Ok(ServerReflectionResponse {
                        valid_host: request.host.clone(),
                        original_request: Some(request),
                        message_response: Some(MessageResponse::ErrorResponse(ErrorResponse {
                            error_code: status.code().into(),
                            error_message: status.message().into(),
                        })),
                    }),
                }
            }

            #[tonic::async_trait]
            impl<S: ServerReflection> ServerReflection for Reflection<ServerReflectionServer<S>> {
                type ServerReflectionInfoStream =
                    BoxStream<'static, Result<ServerReflectionResponse, Status>>;

                async fn server_reflection_info(
                    &self,
                    request: Request<Streaming<ServerReflectionRequest>>,
                ) -> Result<Response<Self::ServerReflectionInfoStream>, Status> {
                    let server = self.0.clone();
                    let responses = request
                        .into_inner()
                        .and_then(move |request| respond(server.clone(), request));
                    Ok(Response::new(responses.boxed()))
                }
            }
        };
    };
}

implement_reflection!(v1);
implement_reflection!(v1alpha);

pub(super) fn add_reflection(
    services: &mut Services,
    descriptor_sets: &[&'static [u8]],
) -> Result<(), Error> {
    let builder = || {
        let descriptor_sets = descriptor_sets.iter().chain([&HEALTH_DESCRIPTOR_SET]);
        descriptor_sets.fold(Builder::configure(), |builder, set| {
            builder.register_encoded_file_descriptor_set(set)
        })
    };
    let (v1, v1alpha) = (Reflection(builder().build_v1()?), Reflection(builder().build_v1alpha()?));
    services.add(pb::v1::server_reflection_server::ServerReflectionServer::new(v1));
    services.add(pb::v1alpha::server_reflection_server::ServerReflectionServer::new(v1alpha));
    Ok(())
}

/// Returns the path of each served method that has a protobuf descriptor.
pub(super) fn list_method_paths(
    services: &Services,
    descriptor_sets: &[&'static [u8]],
) -> Vec<String> {
    let built_in =
        [HEALTH_DESCRIPTOR_SET, pb::v1::FILE_DESCRIPTOR_SET, pb::v1alpha::FILE_DESCRIPTOR_SET];
    let files = descriptor_sets
        .iter()
        .chain(&built_in)
        .flat_map(|set| FileDescriptorSet::decode(*set))
        .flat_map(|set| set.file);
    let mut paths = Vec::new();
    for file in files {
        for service in &file.service {
            let name = format!("{}.{}", file.package(), service.name());
            let name = name.trim_start_matches('.');
            let methods = service.method.iter().filter(|_| services.may_serve(name));
            paths.extend(methods.map(|method| format!("/{name}/{}", method.name())));
        }
    }
    paths
}
