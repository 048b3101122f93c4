"""Forwards HTTP/2 to HOST:PORT, with the stream limit of 0 that an overloaded server sets.

The limit lasts for the first half second of each connection. Prints the proxy's own address, and
then a line for each call that the client started after the limit was restored.
"""

import asyncio
import contextlib
import struct
import sys

HEADERS, SETTINGS, ACK, MAX_CONCURRENT_STREAMS = 1, 4, 1, 3
PREFACE_BYTES, FRAME_HEADER_BYTES = 24, 9


def encode_limit(limit: int) -> bytes:
    return struct.pack(">xHBBIHI", 6, SETTINGS, 0, 0, MAX_CONCURRENT_STREAMS, limit)


async def read_frame(reader: asyncio.StreamReader) -> bytes:
    header = await reader.readexactly(FRAME_HEADER_BYTES)
    return header + await reader.readexactly(int.from_bytes(header[:3]))


async def forward(client_reader: asyncio.StreamReader, client: asyncio.StreamWriter) -> None:
    server_reader, server = await asyncio.open_connection(*sys.argv[1].rsplit(":", 1))

    async def forward_requests() -> None:
        server.write(await client_reader.readexactly(PREFACE_BYTES))
        ack_count = 0
        while frame := await read_frame(client_reader):
            is_ack = frame[3:5] == bytes([SETTINGS, ACK])
            ack_count += is_ack
            if frame[3] == HEADERS and ack_count >= 3:
                print("call", flush=True)
            # Only the first acknowledges a frame of the server.
            if not is_ack or ack_count == 1:
                server.write(frame)

    async def forward_responses() -> None:
        client.write(await read_frame(server_reader) + encode_limit(0))
        asyncio.get_running_loop().call_later(0.5, client.write, encode_limit(2**31 - 1))
        while frame := await read_frame(server_reader):
            client.write(frame)

    with contextlib.closing(client), contextlib.closing(server):
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
            await asyncio.gather(forward_requests(), forward_responses())


async def main() -> None:
    listener = await asyncio.start_server(forward, "127.0.0.1", 0)
    print(f"127.0.0.1:{listener.sockets[0].getsockname()[1]}", flush=True)
    await listener.serve_forever()


asyncio.run(main())
