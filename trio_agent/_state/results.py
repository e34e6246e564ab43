"""From what a tool returned to what the model is told."""

from collections.abc import Callable

from .._data.messages import (
    Attachment,
    ToolResult,
    ToolStatus,
    is_text,
    stored_attachment,
    text_of,
)
from .._text import clean, clip, size
from .call_states import MAY_HAVE_HAD_EFFECTS, TrackedCall

# For the images and PDFs of one result. Each goes with every later request, and is stored. No
# provider takes much more in a whole request.
MAX_FILES = 20
MAX_FILE_BYTES = 20 * 1024 * 1024


def make_result(
    call: TrackedCall,
    status: ToolStatus,
    value: object,
    limit: int | None,
    redact: Callable[[str], str] | None,
) -> ToolResult:
    """`limit` is for all that reaches the model as text, in bytes.

    We redact before we clip, because a secret that is cut in two would not be recognised.
    """
    attachments: tuple[Attachment, ...] = ()
    if type(value) is str:
        output = redact(value) if redact else value
    else:
        output, attachments, not_run = _render(value, limit, redact)
        if not_run:
            status, attachments = ToolStatus.ERROR, ()
            output = (
                f"The tool has a bug: it returned a {not_run[0]} in place of a result, so that work"
                " did not run, or was not waited for. It should have awaited it, called it or made"
                f" a list of it. {MAY_HAVE_HAD_EFFECTS}"
            )
        else:
            output, attachments = _without_excess_files(output, attachments)
            if limit is not None:
                output, attachments = _within(limit, output, attachments)
    output, started = clip(clean(output), limit), call.has_started
    return ToolResult(call.id, status, output, attachments=attachments, started=started)


def _render(
    value: object, limit: int | None, redact: Callable[[str], str] | None
) -> tuple[str, tuple[Attachment, ...], list[str]]:
    from .rendering import Renderer  # Many programs' tools return only text.

    renderer = Renderer(limit, redact)
    items = value if type(value) in (list, tuple) and isinstance(value, list | tuple) else [value]
    if any(isinstance(item, Attachment) for item in items):
        # A list with attachments in it is a sequence of parts, not a JSON array.
        texts = []
        for item in items:
            if isinstance(item, Attachment):
                renderer.attach(item)
            else:
                texts.append(renderer.render(item))
        output = "\n".join(texts)
    else:
        output = renderer.render(value)
    files = renderer.attachments
    if redact:
        output, files = redact(output), [_redacted(file, redact) for file in files]
    return output, tuple(files), renderer.not_run


def _redacted(file: Attachment, redact: Callable[[str], str]) -> Attachment:
    data, name = file.data, file.name and redact(file.name)
    if is_text(file):
        data = redact(data.decode(errors="replace")).encode() or b"\n"
    return stored_attachment(data, file.media_type, name, file.provider_data)


def _without_excess_files(
    output: str, attachments: tuple[Attachment, ...]
) -> tuple[str, tuple[Attachment, ...]]:
    kept, left_out = [], []
    files, room = 0, MAX_FILE_BYTES
    for file in attachments:
        if is_text(file):
            kept.append(file)
        elif files < MAX_FILES and len(file.data) <= room:
            kept.append(file)
            files, room = files + 1, room - len(file.data)
        else:
            left_out.append(file.name or file.media_type)
    if left_out:
        output += (
            f"\n[Left out, because a result may attach only {MAX_FILES} files and"
            f" {MAX_FILE_BYTES >> 20} MiB: {clip(', '.join(left_out), 500)}]"
        )
    return output, tuple(kept)


def _within(
    limit: int, output: str, attachments: tuple[Attachment, ...]
) -> tuple[str, tuple[Attachment, ...]]:
    """If the text files would pass the limit, they join the output, and are clipped with it."""
    texts = [text_of(file) for file in attachments if is_text(file)]
    if size(output) + sum(map(size, texts)) <= limit:
        return output, attachments
    return "\n".join(filter(None, [output, *texts])), tuple(
        a for a in attachments if not is_text(a)
    )
