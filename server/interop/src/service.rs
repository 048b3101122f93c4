//! `grpc.testing.TestService`, implemented exactly as for tonic's server.

use std::{convert::Infallible, time::Duration};

use futures_util::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use http_body_util::BodyExt;
use tokio::net::TcpListener;
use tokio_stream::wrappers::TcpListenerStream;
use tonic::{Request, Response, Status, Streaming, body::Body, codec::CompressionEncoding::Gzip};
use tower::{ServiceExt, layer::layer_fn, service_fn};

use crate::{
    ECHO_INITIAL, ECHO_TRAILING, payload,
    proto::{
        test_service_server::{TestService, TestServiceServer},
        *,
    },
};

type ResponseStream = BoxStream<'static, Result<Reply, Status>>;

/// Creates the service, which runs on Raincheck's server or tonic's.
pub fn new() -> TestServiceServer<impl TestService> {
    TestServiceServer::new(InteropService).accept_compressed(Gzip).send_compressed(Gzip)
}

/// Serves the test service on `listener` until the future is dropped.
pub async fn serve(listener: TcpListener) -> Result<(), raincheck::Error> {
    raincheck::Server::builder()
        .layer(layer_fn(|router: raincheck::Router| {
            service_fn(move |request| echo_metadata(router.clone(), request))
        }))
        .add_service(new())
        .serve_with_incoming(TcpListenerStream::new(listener))
        .await
}

/// Echoes the test metadata. This is a layer because a tonic handler cannot set trailers on a
/// successful response.
async fn echo_metadata(
    router: raincheck::Router,
    request: http::Request<Body>,
) -> Result<http::Response<Body>, Infallible> {
    let [initial, trailing] = [ECHO_INITIAL, ECHO_TRAILING].map(|name| {
        request
            .headers()
            .get(name)
            .map(|value| (http::HeaderName::from_static(name), value.clone()))
    });
    let mut response = router.oneshot(request).await?;
    response.headers_mut().extend(initial);
    Ok(response.map(|body| {
        Body::new(body.map_frame(move |mut frame| {
            frame.trailers_mut().into_iter().for_each(|trailers| trailers.extend(trailing.clone()));
            frame
        }))
    }))
}

struct InteropService;

fn echo_status(status: Option<EchoStatus>) -> Result<(), Status> {
    status
        .filter(|status| status.code != 0)
        .map_or(Ok(()), |status| Err(Status::new(status.code.into(), status.message)))
}

/// Whether the request declares an encoding. tonic does not expose a message's compressed flag.
fn is_compressed<T>(request: &Request<T>) -> bool {
    request.metadata().get("grpc-encoding").is_some_and(|encoding| encoding != "identity")
}

fn check_compression(expected: Option<Flag>, is_compressed: bool) -> Result<(), Status> {
    match expected {
        Some(Flag { value: true }) if !is_compressed => {
            Err(Status::invalid_argument("the request was not compressed"))
        }
        _ => Ok(()),
    }
}

fn stream_responses(request: OutputRequest) -> Result<ResponseStream, Status> {
    echo_status(request.response_status)?;
    let responses = stream::iter(request.response_parameters).then(|parameters| async move {
        if let Ok(micros @ 1..) = parameters.interval_us.try_into() {
            tokio::time::sleep(Duration::from_micros(micros)).await;
        }
        Ok(Reply { payload: payload(parameters.size) })
    });
    Ok(responses.boxed())
}

#[tonic::async_trait]
impl TestService for InteropService {
    type StreamingOutputCallStream = ResponseStream;
    type FullDuplexCallStream = ResponseStream;

    async fn empty_call(&self, _: Request<Empty>) -> Result<Response<Empty>, Status> {
        Ok(Response::new(Empty {}))
    }

    async fn unary_call(&self, request: Request<SimpleRequest>) -> Result<Response<Reply>, Status> {
        check_compression(request.get_ref().expect_compressed, is_compressed(&request))?;
        let request = request.into_inner();
        echo_status(request.response_status)?;
        let mut response = Response::new(Reply { payload: payload(request.response_size) });
        if request.response_compressed != Some(Flag { value: true }) {
            response.disable_compression();
        }
        Ok(response)
    }

    async fn streaming_output_call(
        &self,
        request: Request<OutputRequest>,
    ) -> Result<Response<ResponseStream>, Status> {
        stream_responses(request.into_inner()).map(Response::new)
    }

    async fn streaming_input_call(
        &self,
        request: Request<Streaming<InputRequest>>,
    ) -> Result<Response<InputReply>, Status> {
        let is_compressed = is_compressed(&request);
        let mut requests = request.into_inner();
        let mut response = InputReply::default();
        while let Some(request) = requests.message().await? {
            check_compression(request.expect_compressed, is_compressed)?;
            response.aggregated_payload_size +=
                request.payload.map_or(0, |payload| payload.body.len() as i32);
        }
        Ok(Response::new(response))
    }

    async fn full_duplex_call(
        &self,
        request: Request<Streaming<OutputRequest>>,
    ) -> Result<Response<ResponseStream>, Status> {
        Ok(Response::new(
            request
                .into_inner()
                .and_then(async |request| stream_responses(request))
                .try_flatten()
                .boxed(),
        ))
    }

    async fn unimplemented_call(&self, _: Request<Empty>) -> Result<Response<Empty>, Status> {
        Err(Status::unimplemented(""))
    }
}
