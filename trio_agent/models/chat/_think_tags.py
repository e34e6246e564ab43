"""Reasoning that arrives inside the text, as `<think>...</think>` at its very start. No I/O."""

from ..._data.model import Reasoning, Text

_OPEN, _CLOSE = "<think>", "</think>"


class ThinkTags:
    """Owns whether the text is inside `<think>`, and any half tag that is held back."""

    def __init__(self) -> None:
        self.past = False  # All that follows is plain text.
        self._inside = False
        self.has_closed = False
        self._held = ""  # May be the start of a tag.

    def feed(self, text: str) -> list[Text | Reasoning]:
        text, self._held = self._held + text, ""
        if not self._inside and not self.has_closed:
            start = text.lstrip()
            if _OPEN.startswith(start) and start != _OPEN and len(text) < 64:
                self._held = text
                return []
            if not start.startswith(_OPEN):
                self.past = True
                return [Text(text)]
            text, self._inside = start.removeprefix(_OPEN), True

        chunks: list[Text | Reasoning] = []
        if self._inside:
            thought, tag, text = text.partition(_CLOSE)
            if tag:
                self._inside, self.has_closed = False, True
            elif (at := thought.rfind("<")) >= 0 and _CLOSE.startswith(thought[at:]):
                thought, self._held = thought[:at], thought[at:]
            chunks.append(Reasoning(thought))
        if text := text.lstrip("\n"):
            self.past = True
            chunks.append(Text(text))
        return chunks

    def flush(self) -> list[Text | Reasoning]:
        """What was held back, now that no tag will complete it."""
        held, self._held = self._held, ""
        return [Reasoning(held) if self._inside else Text(held)] if held else []
