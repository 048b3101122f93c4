"""Python's side of the interoperability cases, built from gRPC's own grpc.testing protos.

`peer.py BINARY` runs the cases against `BINARY serve`, then serves them to `BINARY call`.

The streaming cases compress every message of a call or none, because tonic has no per-message
setting. grpcio does not expose a message's compressed flag, so only the Rust side checks it.
"""

import queue
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
from testing import empty_pb2, messages_pb2, test_pb2_grpc

REQUEST_SIZES = (27182, 8, 1828, 45904)
RESPONSE_SIZES = (31415, 9, 2653, 58979)
INITIAL_METADATA = ("x-grpc-test-echo-initial", "test_initial_metadata_value")
TRAILING_METADATA = ("x-grpc-test-echo-trailing-bin", b"\xab\xab\xab")
GZIP = grpc.Compression.Gzip
Code = grpc.StatusCode


def build_payload(size: int) -> Any:
    return messages_pb2.Payload(body=bytes(size))


def build_large_request(**flags: bool) -> Any:
    values = {name: messages_pb2.BoolValue(value=value) for name, value in flags.items()}
    return messages_pb2.SimpleRequest(response_size=314159, payload=build_payload(271828), **values)


def build_streaming_request(*sizes: int, request_size: int = 0) -> Any:
    parameters = [messages_pb2.ResponseParameters(size=size) for size in sizes]
    return messages_pb2.StreamingOutputCallRequest(
        response_parameters=parameters, payload=build_payload(request_size)
    )


def capture_error(
    call: Callable[..., Any], *arguments: Any, **options: Any
) -> tuple[Code, str | None]:
    try:
        call(*arguments, **options)
    except grpc.RpcError as error:
        return error.code(), error.details()
    raise AssertionError("expected an RpcError, but the call succeeded")


def check_unary_calls(stub: Any) -> None:
    assert stub.EmptyCall(empty_pb2.Empty()) == empty_pb2.Empty()
    for request, compression in [
        (build_large_request(), None),
        (build_large_request(expect_compressed=True), GZIP),
        (build_large_request(expect_compressed=False), None),
        (build_large_request(response_compressed=True), None),
        (build_large_request(response_compressed=False), None),
    ]:
        assert stub.UnaryCall(request, compression=compression).payload == build_payload(314159)
    probe = build_large_request(expect_compressed=True)
    assert capture_error(stub.UnaryCall, probe)[0] == Code.INVALID_ARGUMENT


def check_client_and_server_streaming(stub: Any) -> None:
    inputs = [
        messages_pb2.StreamingInputCallRequest(payload=build_payload(size))
        for size in REQUEST_SIZES
    ]
    for compression in (None, GZIP):
        response = stub.StreamingInputCall(iter(inputs), compression=compression)
        assert response.aggregated_payload_size == 74922
    probe = messages_pb2.StreamingInputCallRequest(
        expect_compressed=messages_pb2.BoolValue(value=True)
    )
    assert capture_error(stub.StreamingInputCall, iter([probe]))[0] == Code.INVALID_ARGUMENT
    responses = stub.StreamingOutputCall(build_streaming_request(*RESPONSE_SIZES))
    assert tuple(len(response.payload.body) for response in responses) == RESPONSE_SIZES


def start_duplex_call(stub: Any, **options: Any) -> tuple["queue.Queue[Any]", Any]:
    """Starts a FullDuplexCall that sends requests from the returned queue until it reads None."""
    requests: queue.Queue[Any] = queue.Queue()
    return requests, stub.FullDuplexCall(iter(requests.get, None), **options)


def check_ping_pong_and_empty_stream(stub: Any) -> None:
    requests, responses = start_duplex_call(stub)
    for request_size, size in zip(REQUEST_SIZES, RESPONSE_SIZES, strict=True):
        requests.put(build_streaming_request(size, request_size=request_size))
        assert next(responses).payload == build_payload(size)
    requests.put(None)
    assert list(responses) == []
    assert list(stub.FullDuplexCall(iter([]))) == []


def check_custom_metadata(stub: Any) -> None:
    _, call = stub.UnaryCall.with_call(
        build_large_request(), metadata=(INITIAL_METADATA, TRAILING_METADATA)
    )
    stream = stub.FullDuplexCall(
        iter([build_streaming_request(314159)]), metadata=(INITIAL_METADATA, TRAILING_METADATA)
    )
    assert len(list(stream)) == 1
    for completed_call in (call, stream):
        assert INITIAL_METADATA in map(tuple, completed_call.initial_metadata())
        assert TRAILING_METADATA in map(tuple, completed_call.trailing_metadata())


def check_statuses(stub: Any) -> None:
    special_message = "\t\ntest with whitespace\r\nand Unicode BMP ☺ and non-BMP 😈\t\n"
    for text in ("test status message", special_message):
        status = messages_pb2.EchoStatus(code=2, message=text)
        request = messages_pb2.SimpleRequest(response_status=status)
        assert capture_error(stub.UnaryCall, request) == (Code.UNKNOWN, text)
        stream = stub.FullDuplexCall(
            iter([messages_pb2.StreamingOutputCallRequest(response_status=status)])
        )
        assert capture_error(next, stream) == (Code.UNKNOWN, text)
    assert capture_error(stub.UnimplementedCall, empty_pb2.Empty())[0] == Code.UNIMPLEMENTED


def check_cancellation_and_timeout(stub: Any) -> None:
    empty_queue: queue.Queue[Any] = queue.Queue()
    started_call = stub.StreamingInputCall.future(iter(empty_queue.get, None))
    assert started_call.cancel() and started_call.code() == Code.CANCELLED
    requests, responses = start_duplex_call(stub)
    requests.put(build_streaming_request(31415, request_size=27182))
    next(responses)
    responses.cancel()
    assert capture_error(next, responses)[0] == Code.CANCELLED
    timed_out_requests, responses = start_duplex_call(stub, timeout=0.001)
    timed_out_requests.put(build_streaming_request(request_size=27182))
    code = capture_error(next, responses)[0]
    # A busy server refuses a call that has spent most of its millisecond in the queue.
    refusal = dict(responses.trailing_metadata() or ()).get("raincheck-refused")
    assert code == Code.DEADLINE_EXCEEDED or refusal == "queue-delay", (code, refusal)
    for request_queue in (empty_queue, requests, timed_out_requests):
        request_queue.put(None)
    stub.EmptyCall(empty_pb2.Empty())


def run_client_cases(address: str) -> None:
    with grpc.insecure_channel(address) as channel:
        for case in (
            check_unary_calls,
            check_client_and_server_streaming,
            check_ping_pong_and_empty_stream,
            check_custom_metadata,
            check_statuses,
            check_cancellation_and_timeout,
        ):
            case(test_pb2_grpc.TestServiceStub(channel))
            print("Python against Raincheck:", case.__name__)
        unimplemented_method = test_pb2_grpc.UnimplementedServiceStub(channel).UnimplementedCall
        assert capture_error(unimplemented_method, empty_pb2.Empty())[0] == Code.UNIMPLEMENTED


def echo_metadata(context: grpc.ServicerContext) -> None:
    received = list(context.invocation_metadata())
    context.send_initial_metadata(
        tuple(pair for pair in received if pair[0] == INITIAL_METADATA[0])
    )
    context.set_trailing_metadata(
        tuple(pair for pair in received if pair[0] == TRAILING_METADATA[0])
    )


def echo_status(request: Any, context: grpc.ServicerContext) -> None:
    if request.response_status.code:
        code = next(code for code in Code if code.value[0] == request.response_status.code)
        context.abort(code, request.response_status.message)


class TestService(test_pb2_grpc.TestServiceServicer):  # type: ignore[misc]
    def EmptyCall(self, request: Any, context: grpc.ServicerContext) -> Any:
        return empty_pb2.Empty()

    def UnaryCall(self, request: Any, context: grpc.ServicerContext) -> Any:
        if request.response_compressed.value:
            context.set_compression(GZIP)
        echo_metadata(context)
        echo_status(request, context)
        return messages_pb2.SimpleResponse(payload=build_payload(request.response_size))

    def StreamingOutputCall(self, request: Any, context: grpc.ServicerContext) -> Iterator[Any]:
        echo_status(request, context)
        for parameters in request.response_parameters:
            yield messages_pb2.StreamingOutputCallResponse(payload=build_payload(parameters.size))

    def StreamingInputCall(self, requests: Iterator[Any], context: grpc.ServicerContext) -> Any:
        size = sum(len(request.payload.body) for request in requests)
        return messages_pb2.StreamingInputCallResponse(aggregated_payload_size=size)

    def FullDuplexCall(
        self, requests: Iterator[Any], context: grpc.ServicerContext
    ) -> Iterator[Any]:
        echo_metadata(context)
        for request in requests:
            yield from self.StreamingOutputCall(request, context)


def main(binary: str) -> None:
    with subprocess.Popen([binary, "serve"], stdout=subprocess.PIPE, text=True) as rust_server:
        try:
            assert rust_server.stdout
            run_client_cases(rust_server.stdout.readline().strip())
        finally:
            rust_server.kill()
    server = grpc.server(ThreadPoolExecutor(8))
    test_pb2_grpc.add_TestServiceServicer_to_server(TestService(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    subprocess.run([binary, "call", f"127.0.0.1:{port}"], check=True, timeout=120)
    server.stop(None)
    print("Raincheck's channel against Python: all cases passed")


if __name__ == "__main__":
    main(sys.argv[1])
