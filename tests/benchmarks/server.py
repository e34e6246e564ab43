"""A Chat Completions server on loopback. It prints its port, and serves until its stdin closes.

The prompt is the script. `rounds=3 calls=2 words=5 gap_ms=2 stall=1` asks for three responses of
two calls each, then five deltas 2 ms apart, and then silence in place of the end.
`GET /open` tells how many responses are stalled with their client still there.
"""

import asyncio
import contextlib
import json
import re
import sys

from .contestants import MODEL

SCRIPT = re.compile(rb"rounds=(\d+) calls=(\d+) words=(\d+) gap_ms=(\d+) stall=(\d)")
HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
ENVELOPE = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": MODEL}
USAGE = {"prompt_tokens": 10, "completion_tokens": 10, "total_tokens": 20}
stalled = set()


def chunk(data):
    event = f"data: {data}\n\n".encode()
    return b"%x\r\n%s\r\n" % (len(event), event)


def delta(finish_reason=None, **fields):
    choice = {"index": 0, "delta": fields, "logprobs": None, "finish_reason": finish_reason}
    return chunk(json.dumps(ENVELOPE | {"choices": [choice]}, separators=(",", ":")))


def ending(reason):
    usage = json.dumps(ENVELOPE | {"choices": [], "usage": USAGE})
    return delta(reason) + chunk(usage) + chunk("[DONE]") + b"0\r\n\r\n"


def tool_call(index, n):
    opening = {"id": f"call_{n}", "type": "function", "function": {"name": "work", "arguments": ""}}
    rest = {"function": {"arguments": json.dumps({"label": "done", "n": n})}}
    return b"".join(delta(tool_calls=[{"index": index} | part]) for part in (opening, rest))


async def respond(body, writer):
    rounds, calls, words, gap_ms, stall = map(int, SCRIPT.search(body).groups())
    # The script moves on only as results come back, so a client has to send its whole history.
    answered = body.count(b'"tool_call_id"')
    start = HEAD + delta(role="assistant")
    if answered < rounds * calls:
        batch = b"".join(tool_call(index, answered + index) for index in range(calls))
        writer.write(start + batch + ending("tool_calls"))
        return
    pieces = [start, *(delta(content=f"w{n} ") for n in range(words))]
    if stall:
        stalled.add(writer)
    else:
        pieces.append(ending("stop"))
    if not gap_ms:  # One write, so that how the client's reads fall does not depend on our speed.
        writer.write(b"".join(pieces))
        return
    for piece in pieces:
        writer.write(piece)
        await asyncio.sleep(gap_ms / 1000)


async def serve(reader, writer):
    with contextlib.closing(writer), contextlib.suppress(EOFError, ConnectionError):
        try:
            while (head := await reader.readuntil(b"\r\n\r\n")).startswith(b"POST"):
                length = re.search(rb"(?i)content-length: *(\d+)", head)
                await respond(await reader.readexactly(int(length[1])), writer)
            writer.write(b"HTTP/1.0 200 OK\r\n\r\n%d" % len(stalled))
        finally:
            stalled.discard(writer)


async def main():
    server = await asyncio.start_server(serve, "127.0.0.1", 0, backlog=10_000)
    print(server.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(main())
