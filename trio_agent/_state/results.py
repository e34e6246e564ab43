"""From what a tool returned to what the model is told."""

from .._data.messages import Attachment, ToolResult, ToolStatus, is_text, text_of
from .._text import clean, clip, size
from .call_states import MAY_HAVE_HAD_EFFECTS, STARTED, TrackedCall


def make_result(
    call: TrackedCall, status: ToolStatus, value: object, limit: int | None
) -> ToolResult:
    """`limit` is for all that reaches the model as text, in bytes."""
    attachments: tuple[Attachment, ...] = ()
    if type(value) is str:
        output = value
    else:
        output, attachments, not_run = _render(value)
        if not_run:
            status, attachments = ToolStatus.ERROR, ()
            output = (
                f"The tool has a bug: it returned a {not_run[0]} in place of a result, so that work"
                " did not run. It should have awaited it, called it or made a list of it."
                f" {MAY_HAVE_HAD_EFFECTS}"
            )
        elif limit is not None:
            output, attachments = _within(limit, output, attachments)
    output, started = clip(clean(output), limit), call.state in STARTED
    return ToolResult(call.id, status, output, attachments=attachments, started=started)


def _render(value: object) -> tuple[str, tuple[Attachment, ...], list[str]]:
    from .rendering import Renderer  # Many programs' tools return only text.

    renderer = Renderer()
    items = value if type(value) in (list, tuple) and isinstance(value, list | tuple) else [value]
    if any(isinstance(item, Attachment) for item in items):
        # A list with attachments in it is a sequence of parts, not a JSON array.
        texts = []
        for item in items:
            if isinstance(item, Attachment):
                renderer.attachments.append(item)
            else:
                texts.append(renderer.render(item))
        output = "\n".join(texts)
    else:
        output = renderer.render(value)
    return output, tuple(renderer.attachments), renderer.not_run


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
