"""Calls the store with gRPC-Web from pages in Chromium."""

import http.server
import threading
from typing import Any

import grpc
from google.protobuf.message import Message
from harness import STORE, open_browser_page, run_server
from playwright.sync_api import Page
from raincheck.store.v1 import store_pb2, store_pb2_grpc

TRAILER_FLAG = 0x80

# `startCall` returns the response's headers, or the error of `fetch`.
PAGE = b"""<!doctype html><script>
const calls = new Map();

async function startCall([url, body, options]) {
  try {
    const response = await fetch(url, { method: "POST", body: new Uint8Array(body), ...options });
    calls.set(url, { reader: response.body?.getReader(), bytes: [] });
    return { status: response.status, ...Object.fromEntries(response.headers) };
  } catch (error) {
    return { error: error.message };
  }
}

async function readBytes([url, count]) {
  const { reader, bytes } = calls.get(url);
  while (bytes.length < count) bytes.push(...(await reader.read()).value);
  return bytes.splice(0, count);
}
</script>"""

GRPC_WEB_OPTIONS = {
    "headers": {"content-type": "application/grpc-web+proto", "x-grpc-web": "1"},
    "credentials": "include",
}


class PageHandler(http.server.BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.send_response(200)
        self.send_header("content-type", "text/html")
        self.end_headers()
        self.wfile.write(PAGE)

    def log_message(self, format: str, *args: Any) -> None:
        pass


def start_call(page: Page, url: str, request: Message, options: Any = GRPC_WEB_OPTIONS) -> Any:
    message = request.SerializeToString()
    body = b"\0" + len(message).to_bytes(4, "big") + message
    return page.evaluate("startCall", [url, list(body), options])


def read_frame(page: Page, url: str, expected_flag: int = 0) -> bytes:
    flag, *length = page.evaluate("readBytes", [url, 5])
    payload = bytes(page.evaluate("readBytes", [url, int.from_bytes(length, "big")]))
    assert flag == expected_flag, payload
    return payload


def check_allowed_origin(page: Page, service_url: str) -> None:
    put_url, watch_url, get_url = (f"{service_url}/{name}" for name in ["Put", "Watch", "Get"])
    assert start_call(page, watch_url, store_pb2.WatchRequest(key="color"))["status"] == 200
    for value in b"red", b"green":
        headers = start_call(page, put_url, store_pb2.PutRequest(key="color", value=value))
        assert headers["status"] == 200, headers
        assert store_pb2.PutResponse.FromString(read_frame(page, put_url)).revision > 0
        assert b"grpc-status:0\r\n" in read_frame(page, put_url, TRAILER_FLAG)
        # The stream is still open. It may also send responses without events.
        assert any(value in read_frame(page, watch_url) for _ in range(2))

    assert "grpc-status" not in start_call(page, get_url, store_pb2.GetRequest(key="color"))
    refusal = start_call(page, get_url, store_pb2.GetRequest(key="color"))
    assert (refusal["grpc-status"], refusal["raincheck-refused"]) == ("8", "quota"), refusal
    assert int(refusal["grpc-retry-pushback-ms"]) > 0


def check_grpc_web() -> None:
    pages = http.server.ThreadingHTTPServer(("127.0.0.1", 0), PageHandler)
    threading.Thread(target=pages.serve_forever, daemon=True).start()
    allowed_origin = f"http://127.0.0.1:{pages.server_port}"
    flags = ["--grpc-web-origin", "https://other.test", "--grpc-web-origin", allowed_origin]
    with (
        run_server("raincheck-store", *flags, "--quota", f"rate=1/h,method={STORE}/Get") as store,
        run_server("raincheck-store") as default_store,
        grpc.insecure_channel(store.address) as channel,
        open_browser_page(800, 600) as page,
    ):
        service_url = f"http://{store.address}/{STORE}"
        forbidden_put = store_pb2.PutRequest(key="forbidden", value=b"x")
        page.goto(allowed_origin)
        check_allowed_origin(page, service_url)
        default_url = f"http://{default_store.address}/{STORE}/Put"
        assert "error" in start_call(page, default_url, forbidden_put)

        page.goto(f"http://localhost:{pages.server_port}")
        assert "error" in start_call(page, f"{service_url}/Put", forbidden_put)
        # This needs no preflight. The response is opaque, so its status reads as 0.
        simple_options = {"mode": "no-cors", "headers": {"content-type": "text/plain"}}
        assert start_call(page, f"{service_url}/Put", forbidden_put, simple_options)["status"] == 0

        # As after DNS rebinding: another server's page has the store's address as its origin.
        rebound_url = f"http://{store.address}/"
        page.route(rebound_url, lambda route: route.fulfill(body=PAGE, content_type="text/html"))
        page.goto(rebound_url)
        rejection = start_call(page, f"{service_url}/Put", forbidden_put)
        assert (rejection["status"], rejection["grpc-status"]) == (403, "7"), rejection

        listing = store_pb2_grpc.StoreServiceStub(channel).List(store_pb2.ListRequest(), timeout=30)
        assert [entry.key for entry in listing.entries] == ["color"], listing
    print("Chromium calls the store from an allowed origin, and from no other.")


if __name__ == "__main__":
    check_grpc_web()
