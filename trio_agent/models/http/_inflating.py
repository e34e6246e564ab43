"""Reading a response's body, a bounded piece at a time even if it is compressed.

We ask for no compression, but a server or a proxy may compress all the same. httpx would inflate
each read whole, and a few kilobytes can hold gigabytes. Our bounds would then be checked too late.
"""

import zlib
from collections.abc import AsyncIterator

import httpx
import trio

_PIECE = 64 * 1024
_MAX_LAYERS = 4


def body_of(response: httpx.Response, accept_encoding: str) -> AsyncIterator[bytes]:
    if response.is_stream_consumed:  # A mock, or a client's hook, has read it already.
        return response.aiter_bytes()
    named = response.headers.get("content-encoding", "").lower().split(",")
    codings = [coding for coding in map(str.strip, named) if coding not in ("", "identity")]
    others = set(codings) - {"gzip", "x-gzip", "deflate"}
    if others and all(coding in accept_encoding.lower() for coding in others):
        return response.aiter_bytes()  # The user has asked for one that only httpx can read.
    # The raw stream costs two generators fewer for each delta than httpx's iterators do.
    body: AsyncIterator[bytes] = aiter(response.stream)  # type: ignore[arg-type]
    if not others:
        for coding in reversed(codings[-_MAX_LAYERS:]):
            body = _inflated(body, coding)
    return body


async def _inflated(body: AsyncIterator[bytes], coding: str) -> AsyncIterator[bytes]:
    inflater = None
    async for received in body:
        # A piece that is full may have more behind it, even when all the input has been taken.
        is_full = False
        while received or is_full:
            if inflater is None:
                inflater = zlib.decompressobj(_window_bits(coding, received))
            try:
                piece = inflater.decompress(received, _PIECE)
            except zlib.error as error:
                raise httpx.DecodingError(f"its {coding} compression is damaged: {error}") from None
            received, is_full = inflater.unconsumed_tail, len(piece) == _PIECE
            if inflater.eof:  # Another gzip member may follow.
                received, is_full, inflater = inflater.unused_data, False, None
            if piece:
                yield piece
            await trio.lowlevel.checkpoint()


def _window_bits(coding: str, start: bytes) -> int:
    if coding != "deflate":
        return zlib.MAX_WBITS | 16
    # The standard wants zlib's header before the data, but some servers leave it out.
    return zlib.MAX_WBITS if start[0] & 0x0F == 8 else -zlib.MAX_WBITS
