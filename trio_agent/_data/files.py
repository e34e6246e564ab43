"""What kind of file some bytes are, and what text they hold."""

import codecs
import re

from ..errors import UsageError

# Labels are often wrong, and a provider refuses a file whose label does not fit its content.
_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"(?s)GIF8[79]a.{0,800}\0",
    "image/webp": rb"(?s)RIFF....WEBP",
    "application/pdf": rb"%PDF-",
}
_TEXT_TYPES = (
    r"text/.*|.*\+(json|xml|yaml)"
    r"|application/(x-)?(json|jsonl|ndjson|xml|yaml|toml|csv|sql|sh|javascript)"
)
# Labels that say nothing. Browsers on Windows give the second to CSV files.
_VAGUE_TYPES = ("application/octet-stream", "application/vnd.ms-excel")

_DECLARATION = rb"""(?i)<(?:\?xml|meta)[^>]*(?:encoding|charset)=["']?([\w-]+)"""

# UTF-32 comes first, because its little-endian mark begins with that of UTF-16.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}


def type_by_content(data: bytes) -> str | None:
    """The media type of an image or a PDF. None for anything else."""
    return next((kind for kind, start in _SIGNATURES.items() if re.match(start, data)), None)


def is_text_type(media_type: str) -> bool:
    return bool(re.fullmatch(_TEXT_TYPES, media_type))


def normalize(data: bytes, label: str, name: str | None) -> tuple[bytes, str]:
    """The file and its media type as models take them: an image, a PDF, or `text/*` in UTF-8."""
    if by_content := type_by_content(data):
        return data, by_content
    kind, what = label.partition(";")[0].strip().lower(), name or "the attachment"
    if kind in _SIGNATURES:
        return data, kind
    if not is_text_type(kind) and (kind not in _VAGUE_TYPES or _is_binary(data)):
        raise UsageError(
            f"models take {', '.join(_SIGNATURES)} and text/*, not {label!r}, which {what} is"
        )
    try:
        text = decode(data, label)
    except ValueError as error:
        raise UsageError(
            f"{what} {error}. Save it as UTF-8, or name its encoding in the media type, as in"
            " 'text/csv; charset=windows-1252'"
        ) from None
    return text.encode(), kind if kind.startswith("text/") else "text/plain"


def decode(data: bytes, label: str) -> str:
    """A text file's content. If its encoding cannot be told, a `ValueError` says why."""
    charset = _marked_charset(data) or _labelled_charset(data, label) or _wide_charset(data)
    if charset is None:
        text = data.decode(errors="replace")
        # Without a mark, UTF-16 in a script such as Cyrillic is valid UTF-8, but half of it is
        # control characters.
        if len(re.findall(r"[\x01-\x06\x0e-\x19]", text[:4096])) > max(1, len(text[:4096]) // 5):
            raise ValueError("is full of control characters, and its encoding cannot be told")
        if "\ufffd" not in text or _is_damaged_utf8(data):
            return text
        if declared := re.search(_DECLARATION, data[:1024]):
            charset = _labelled_charset(data, f"; charset={declared[1].decode()}")
    try:
        return data.decode(charset or "utf-8").lstrip("\ufeff")
    except LookupError:
        raise ValueError(f"has the charset {charset!r}, which is unknown") from None
    except UnicodeDecodeError as error:
        place = f"byte {data[error.start]:#04x} at offset {error.start}"
        if charset is None:
            raise ValueError(f"is not UTF-8 ({place}), and its encoding cannot be told") from None
        raise ValueError(f"is not in the encoding {charset} that it claims ({place})") from None


def _marked_charset(data: bytes) -> str | None:
    return next((charset for mark, charset in _MARKS.items() if data.startswith(mark)), None)


def _labelled_charset(data: bytes, label: str) -> str | None:
    found = re.search(r"""(?i);\s*charset\s*=\s*["']?([^\s"';]+)""", label)
    charset = found[1].lower() if found else None
    if charset in ("utf-8", "utf8", "us-ascii", "ascii"):
        return None  # That is what we assume anyway.
    if charset in ("utf-16", "utf-32"):  # Without a mark, the label does not tell the byte order.
        return _wide_charset(data) or charset
    # Files from Windows are often labelled Latin-1, which lacks its quotation marks and its euro.
    if charset in ("iso-8859-1", "latin-1", "latin1") and not re.search(
        b"[\x81\x8d\x8f\x90\x9d]", data
    ):
        return "windows-1252"
    return charset


def _wide_charset(data: bytes) -> str | None:
    """UTF-16 or UTF-32 without a mark. In Latin text, their high bytes are nearly all zero."""
    start = data[:4096]
    if b"\0" not in start:
        return None
    for width, name in ((4, "utf-32"), (2, "utf-16")):
        if len(data) % width == 0:
            zeros = [start[n::width].count(0) * width / len(start) for n in range(width)]
            if zeros[0] < 0.1 and min(zeros[1:]) > 0.5:
                return f"{name}-le"
            if zeros[-1] < 0.1 and min(zeros[:-1]) > 0.5:
                return f"{name}-be"
    return None


def _is_damaged_utf8(data: bytes) -> bool:
    """Whether it is UTF-8 but for a few stray bytes, as when a file is cut inside a character.

    Text in another encoding hardly ever forms the longer characters of UTF-8 by chance. Bytes of
    0xFF are padding, and tell nothing.
    """
    data = data.replace(b"\xff", b"")
    good = data.decode(errors="ignore")
    stray_bytes = len(data) - len(good.encode())
    longer_characters = len(good) - len(good.encode("ascii", "ignore"))
    return 4 * stray_bytes <= longer_characters


def _is_binary(data: bytes) -> bool:
    is_wide = _marked_charset(data) or _wide_charset(data)
    return not is_wide and re.search(rb"[\0-\x06\x0e-\x19]", data[:4096]) is not None
