//! The interoperability test cases, run through a generated client on Raincheck's channel.

use std::time::Duration;

use futures_util::{TryStreamExt, stream};
use raincheck_client::Channel;
use tokio::sync::mpsc::unbounded_channel;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Code, Request, Status, codec::CompressionEncoding::Gzip, metadata::MetadataValue};

use crate::{
    ECHO_INITIAL, ECHO_TRAILING, payload,
    proto::{
        test_service_client::TestServiceClient,
        unimplemented_service_client::UnimplementedServiceClient, *,
    },
};

const REQUEST_SIZES: [i32; 4] = [27182, 8, 1828, 45904];
const RESPONSE_SIZES: [i32; 4] = [31415, 9, 2653, 58979];

type Client = TestServiceClient<Channel>;

/// Runs every case against the server at `address`. Panics on the first unexpected response.
pub async fn run(address: &str) -> Result<(), Box<dyn std::error::Error>> {
    let channel = Channel::builder(address).timeout(Duration::from_secs(60)).build()?;
    let mut client = Client::new(channel.clone());
    client.empty_call(Empty {}).await?;
    check_large_unary_and_one_way_streams(client.clone(), false).await?;
    check_large_unary_and_one_way_streams(
        client.clone().send_compressed(Gzip).accept_compressed(Gzip),
        true,
    )
    .await?;
    check_ping_pong_and_empty_stream(&mut client).await?;
    check_custom_metadata(&mut client).await?;
    for message in
        ["test status message", "\t\ntest with whitespace\r\nand Unicode BMP ☺ and non-BMP 😈\t\n"]
    {
        check_status_code_and_message(&mut client, message).await;
    }
    assert_eq!(client.unimplemented_call(Empty {}).await.unwrap_err().code(), Code::Unimplemented);
    let no_service = UnimplementedServiceClient::new(channel).unimplemented_call(Empty {}).await;
    assert_eq!(no_service.unwrap_err().code(), Code::Unimplemented);
    Ok(check_cancellation_and_timeout(&mut client).await?)
}

fn output_request(sizes: &[i32], request_size: i32) -> OutputRequest {
    let response_parameters =
        sizes.iter().map(|size| ResponseParameters { size: *size, interval_us: 0 }).collect();
    OutputRequest { response_parameters, payload: payload(request_size), response_status: None }
}

fn large_request(is_compressed: bool) -> SimpleRequest {
    let flag = Some(Flag { value: is_compressed });
    SimpleRequest {
        response_size: 314_159,
        payload: payload(271_828),
        response_compressed: flag,
        expect_compressed: flag,
        ..Default::default()
    }
}

async fn check_large_unary_and_one_way_streams(
    mut client: Client,
    is_compressed: bool,
) -> Result<(), Status> {
    let (headers, response, _) =
        client.unary_call(large_request(is_compressed)).await?.into_parts();
    assert_eq!(response.payload, payload(314_159));
    assert_eq!(headers.get("grpc-encoding").is_some_and(|name| name == "gzip"), is_compressed);
    let expect_compressed = Some(Flag { value: is_compressed });
    let inputs =
        REQUEST_SIZES.map(|size| InputRequest { payload: payload(size), expect_compressed });
    assert_eq!(
        client.streaming_input_call(stream::iter(inputs)).await?.get_ref().aggregated_payload_size,
        74922
    );
    let responses =
        client.streaming_output_call(output_request(&RESPONSE_SIZES, 0)).await?.into_inner();
    assert_eq!(
        responses.map_ok(|response| response.payload).try_collect::<Vec<_>>().await?,
        RESPONSE_SIZES.map(payload)
    );
    Ok(())
}

async fn check_ping_pong_and_empty_stream(client: &mut Client) -> Result<(), Status> {
    let (sender, requests) = unbounded_channel();
    let send = move |index: usize| {
        sender.send(output_request(&RESPONSE_SIZES[index..=index], REQUEST_SIZES[index]))
    };
    send(0).expect("the stream is open");
    let mut responses =
        client.full_duplex_call(UnboundedReceiverStream::new(requests)).await?.into_inner();
    for (index, size) in RESPONSE_SIZES.into_iter().enumerate() {
        assert_eq!(responses.message().await?, Some(Reply { payload: payload(size) }));
        if index + 1 < RESPONSE_SIZES.len() {
            send(index + 1).expect("the stream is open");
        }
    }
    drop(send);
    assert_eq!(responses.message().await?, None);
    assert_eq!(client.full_duplex_call(stream::empty()).await?.into_inner().message().await?, None);
    Ok(())
}

async fn check_custom_metadata(client: &mut Client) -> Result<(), Status> {
    fn with_metadata<T>(message: T) -> Request<T> {
        let mut request = Request::new(message);
        request
            .metadata_mut()
            .insert(ECHO_INITIAL, MetadataValue::from_static("test_initial_metadata_value"));
        request
            .metadata_mut()
            .insert_bin(ECHO_TRAILING, MetadataValue::from_bytes(b"\xab\xab\xab"));
        request
    }
    let unary = client.unary_call(with_metadata(large_request(false))).await?.into_parts().0;
    let (headers, mut responses, _) = client
        .full_duplex_call(with_metadata(stream::iter([output_request(&[314_159], 271_828)])))
        .await?
        .into_parts();
    let trailers = responses.trailers().await?.unwrap_or_default();
    for (headers, trailers) in [(&unary, &unary), (&headers, &trailers)] {
        assert_eq!(headers.get(ECHO_INITIAL).expect("no header"), "test_initial_metadata_value");
        assert_eq!(
            trailers.get_bin(ECHO_TRAILING).expect("no trailer").as_encoded_bytes(),
            b"q6ur"
        );
    }
    Ok(())
}

async fn check_status_code_and_message(client: &mut Client, message: &str) {
    let response_status = Some(EchoStatus { code: 2, message: message.into() });
    let unary = client
        .unary_call(SimpleRequest {
            response_status: response_status.clone(),
            ..Default::default()
        })
        .await;
    let duplex = async {
        let request = OutputRequest { response_status, ..Default::default() };
        client.full_duplex_call(stream::iter([request])).await?.into_inner().message().await
    };
    for status in [unary.unwrap_err(), duplex.await.unwrap_err()] {
        assert_eq!((status.code(), status.message()), (Code::Unknown, message));
    }
}

/// A tonic client cancels by dropping the call, so there is no status to check. The channel must
/// remain usable.
async fn check_cancellation_and_timeout(client: &mut Client) -> Result<(), Status> {
    let unfinished_stream =
        |request| futures_util::StreamExt::chain(stream::iter([request]), stream::pending());
    let after_begin = client.streaming_input_call(stream::pending());
    assert!(tokio::time::timeout(Duration::from_millis(50), after_begin).await.is_err());
    let mut responses = client
        .full_duplex_call(unfinished_stream(output_request(&[31415], 27182)))
        .await?
        .into_inner();
    assert!(responses.message().await?.is_some());
    drop(responses);

    let mut request = Request::new(unfinished_stream(output_request(&[], 27182)));
    request.set_timeout(Duration::from_millis(1));
    let timed_out = async { client.full_duplex_call(request).await?.into_inner().message().await };
    let status = timed_out.await.unwrap_err();
    // A busy server refuses a call that has spent most of its millisecond in the queue.
    let is_refused =
        status.metadata().get("raincheck-refused").is_some_and(|reason| reason == "queue-delay");
    assert!(status.code() == Code::DeadlineExceeded || is_refused, "{status:?}");
    client.empty_call(Empty {}).await.map(drop)
}
