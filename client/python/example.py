"""Uses the store from Python, with deadlines, retries, idempotency keys and a watch."""

import sys
import uuid
from pathlib import Path

import grpc
from raincheck.store.v1 import store_pb2, store_pb2_grpc

SERVICE_CONFIG = Path(__file__).parent.parent / "service-config.json"

# One deadline covers all of a call's attempts.
TIMEOUT_SECONDS = 10


def create_idempotency_metadata() -> tuple[tuple[str, str]]:
    """Returns metadata for one write. Retries reuse its key, so the write applies once."""
    return (("idempotency-key", str(uuid.uuid4())),)


def main(address: str) -> None:
    options = [("grpc.service_config", SERVICE_CONFIG.read_text())]
    with grpc.insecure_channel(address, options) as channel:
        store = store_pb2_grpc.StoreServiceStub(channel)

        put_request = store_pb2.PutRequest(key="greeting", value=b"hello from Python")
        put_response = store.Put(
            put_request, timeout=TIMEOUT_SECONDS, metadata=create_idempotency_metadata()
        )

        get_response = store.Get(store_pb2.GetRequest(key="greeting"), timeout=TIMEOUT_SECONDS)
        print(get_response.entry.value.decode())

        increment_request = store_pb2.IncrementRequest(key="visits", delta=1)
        increment_response = store.Increment(
            increment_request, timeout=TIMEOUT_SECONDS, metadata=create_idempotency_metadata()
        )
        print("visits:", increment_response.value)

        # To resume after an error, watch again after the last response's nonzero revision.
        watch_request = store_pb2.WatchRequest(key="visits", after_revision=put_response.revision)
        responses = store.Watch(watch_request, timeout=TIMEOUT_SECONDS)
        event = next(event for response in responses for event in response.events)
        print("watched:", event.key, event.value.decode())
        responses.cancel()


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:50051")
