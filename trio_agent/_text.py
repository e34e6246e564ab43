"""Text from outside: made encodable, measured, and kept within bounds."""


def clean(text: str) -> str:
    """Replace lone surrogates, which JSON can carry but UTF-8, servers and terminals cannot."""
    if text.isascii():
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def size(text: str) -> int:
    """The length of `text` in UTF-8."""
    return len(text) if text.isascii() else len(text.encode(errors="surrogatepass"))


def clip(text: str, limit: int | None) -> str:
    """`text` within `limit` bytes, cut in the middle."""
    if limit is None or size(text) <= limit:
        return text
    excerpt = Excerpt(limit)
    excerpt.add(text)
    return str(excerpt)


def room_after(notice: str, limit: int | None) -> int | None:
    """The bytes left beside a notice that is never cut. Under a tiny limit, half of it."""
    return limit and max(limit - size(notice), limit // 2)


def describe(error: BaseException) -> str:
    """One line on an exception, looking through groups."""
    if isinstance(error, BaseExceptionGroup):
        return "; ".join(map(describe, error.exceptions))
    try:
        message = str(error)
    except Exception:
        message = ""
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


class Excerpt:
    """The head and tail of a growing text, in memory proportional to `limit` bytes."""

    __slots__ = ("_data", "_limit", "_total")

    def __init__(self, limit: int | None) -> None:
        self._limit = limit
        self._data = bytearray()
        self._total = 0

    def add(self, text: str) -> None:
        data = clean(text).encode()
        self._total += len(data)
        self._data += data
        # Trimming only at four times the limit keeps many small additions linear.
        if self._limit is not None and len(self._data) > 4 * self._limit:
            del self._data[self._limit : len(self._data) - self._limit]

    def __str__(self) -> str:
        return self.within(self._limit)

    def within(self, limit: int | None, *, whole_lines: bool = False) -> str:
        """The text within `limit` bytes, which is at most the limit it was collected under."""
        if limit is None or self._total <= limit:
            return self._data.decode()
        marker = "\n[... {} bytes omitted ...]\n"
        room = limit - len(marker.format(self._total))
        if room < limit // 2:
            marker, room = "[...]", max(limit - 5, 0)
        # A character split by the cut is dropped.
        head = self._data[: room - room // 2].decode(errors="ignore")
        tail = self._data[len(self._data) - room // 2 :].decode(errors="ignore")
        if whole_lines:
            head, tail = head.rpartition("\n")[0], tail.partition("\n")[2]
        return head + marker.format(self._total - size(head) - size(tail)) + tail
