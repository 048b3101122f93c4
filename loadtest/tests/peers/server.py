"""Serves the test protos on Python's gRPC, and validates requests with Python's own JSON parser.

Usage: server.py DIRECTORY, which contains descriptors.binpb, the JSON samples and the TLS files.
It listens on DIRECTORY/python.sock, and prints the port on which it requires mutual TLS.
"""

import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory
from grpc_reflection.v1alpha import reflection

DIRECTORY = Path(sys.argv[1])
POOL = descriptor_pool.DescriptorPool()
for file in descriptor_pb2.FileDescriptorSet.FromString(
    (DIRECTORY / "descriptors.binpb").read_bytes()
).file:
    POOL.Add(file)


def get_message_class(name: str) -> Any:
    return message_factory.GetMessageClass(POOL.FindMessageTypeByName(name))


def build_validator(name: str, sample: str) -> Callable[[bytes, grpc.ServicerContext], bytes]:
    """Returns a handler that fails unless its request is the message in the file `sample`."""
    text = (DIRECTORY / sample).read_text(encoding="utf-8")
    expected = json_format.Parse(text, get_message_class(name)(), descriptor_pool=POOL)

    def handle(request: bytes, context: grpc.ServicerContext) -> bytes:
        received = get_message_class(name).FromString(request)
        expected_bytes = expected.SerializeToString(deterministic=True)
        if received.SerializeToString(deterministic=True) != expected_bytes:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"not {sample}: {received}")
        return request

    return handle


def unary(request: bytes, context: grpc.ServicerContext) -> bytes:
    message = get_message_class("test.TestMessage").FromString(request)
    if message.code:
        context.abort(list(grpc.StatusCode)[message.code], message.text)
    return request


def download(request: bytes, _: grpc.ServicerContext) -> Iterator[bytes]:
    yield from [request] * get_message_class("test.TestMessage").FromString(request).count


def upload(requests: Iterator[bytes], _: grpc.ServicerContext) -> bytes:
    return list(requests)[-1]


def chat(requests: Iterator[bytes], _: grpc.ServicerContext) -> Iterator[bytes]:
    yield from requests


def main() -> None:
    single = grpc.unary_unary_rpc_method_handler
    services: dict[str, dict[str, grpc.RpcMethodHandler[bytes, bytes]]] = {
        "test.Shapes": {
            "Unary": single(unary),
            "Download": grpc.unary_stream_rpc_method_handler(download),
            "Upload": grpc.stream_unary_rpc_method_handler(upload),
            "Chat": grpc.stream_stream_rpc_method_handler(chat),
        },
        "mapping.Mapping": {"Send": single(build_validator("mapping.Everything", "mapping.json"))},
        "editions.Modern": {"Send": single(build_validator("editions.Order", "editions.json"))},
    }
    handlers = [grpc.method_handlers_generic_handler(*service) for service in services.items()]
    server = grpc.server(ThreadPoolExecutor(16), handlers=handlers)
    reflection.enable_server_reflection(list(services), server, POOL)

    key = (DIRECTORY / "key.pem").read_bytes()
    certificate = (DIRECTORY / "certificate.pem").read_bytes()
    credentials = grpc.ssl_server_credentials([(key, certificate)], certificate, True)
    server.add_insecure_port(f"unix:{DIRECTORY / 'python.sock'}")
    port = server.add_secure_port("127.0.0.1:0", credentials)
    server.start()
    print(port, flush=True)
    server.wait_for_termination()


if __name__ == "__main__":
    main()
