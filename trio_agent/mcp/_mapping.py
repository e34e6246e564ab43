"""From what a server says to what a model is told. No I/O."""

import base64
import collections
import hashlib
import re
from collections.abc import Sequence

from mcp import types

from .. import Attachment, ToolError
from ._structured import merged_content

MAX_NAME = 64

# By content, because providers refuse a mislabelled file, and with it the whole conversation.
SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"RIFF....WEBP",
    "application/pdf": rb"%PDF-",
}


def valid_names(originals: Sequence[str], prefix: str) -> dict[str, str]:
    """A distinct name that providers take for each of the distinct `originals`.

    The names do not depend on the order of the list: a stored approval refers to its tool by name.
    """
    names = {each: prefix + re.sub(r"[^A-Za-z0-9_-]", "_", each) for each in originals}
    uses = collections.Counter(names.values())
    for original, name in sorted(names.items()):
        if 0 < len(name) <= MAX_NAME and (uses[name] == 1 or name == prefix + original):
            continue
        digest = hashlib.sha256(ascii(original).encode())
        while (marked := f"{name[: MAX_NAME - 9]}_{digest.hexdigest()[:8]}") in uses:
            digest.update(b"again")
        names[original] = marked
        uses[marked] = 1
    return names


def progress_line(progress: float, total: float | None, message: str | None) -> str:
    count = f"{progress:.12g}" if total is None else f"{progress:.12g}/{total:.12g}"
    return f"[{count}] {message}".rstrip("\n") + "\n" if message else f"[{count}]\n"


def tool_output(result: types.CallToolResult) -> str | list[str | Attachment]:
    """What the tool returns. Raises `ToolError` if the server says that the call failed."""
    parts = [_part(block) for block in merged_content(result)]
    if not result.is_error and any(isinstance(part, Attachment) for part in parts):
        return parts
    text = "\n".join(
        part if isinstance(part, str) else _left_out(part.media_type) for part in parts
    )
    if result.is_error:
        raise ToolError(text or "The MCP server reported an error, and gave no reason.")
    return text


def _part(block: types.ContentBlock) -> str | Attachment:
    match block:
        case types.TextContent():
            return block.text
        case types.ImageContent():
            return _file(block.data, block.mime_type, None)
        case types.EmbeddedResource(resource=types.TextResourceContents() as resource):
            return f"[Resource {resource.uri}]\n{resource.text}"
        case types.EmbeddedResource(resource=types.BlobResourceContents() as blob):
            return _file(blob.blob, blob.mime_type or "binary", blob.uri)
        case types.ResourceLink():
            return f"[Link to resource {block.uri}] {block.description or block.name}"
        case _:
            return _left_out(getattr(block, "mime_type", block.type))


def _file(encoded: str, media_type: str, uri: str | None) -> str | Attachment:
    try:
        data = base64.b64decode(encoded)
    except ValueError:
        return _left_out(f"damaged {media_type}", uri)
    for actual, signature in SIGNATURES.items():
        if re.match(signature, data, re.DOTALL):
            return Attachment(data, actual, name=(uri and uri.rpartition("/")[2]) or None)
    if re.match(r"text/|[^;]*[/+](json|xml)\b", media_type):
        return f"[Resource {uri or media_type}]\n{data.decode(errors='replace')}"
    return _left_out(media_type, uri)


def _left_out(kind: str, uri: str | None = None) -> str:
    return f"[Left out: {kind} content{f' of {uri}' if uri else ''}, which cannot be shown]"
