"""The values that a model hands to its encoder, and the encoder to a decoder."""

from typing import Any

import attrs

from .._data.messages import Part
from .._data.model import Request
from ._servers import Server

JSON = dict[str, Any]


@attrs.frozen
class Options:
    """A model's settings. `origin` names its protocol and host, and marks its provider data."""

    model: str
    origin: str
    server: Server
    temperature: float | None
    reasoning_effort: str | None
    tool_choice: str | None
    extra_body: JSON

    def own_data(self, part: Part) -> JSON:
        """The part's provider data, if it came from this server by this protocol."""
        data = part.provider_data
        return data if isinstance(data, dict) and data.get("origin") == self.origin else {}


@attrs.define
class Sent:
    """A request as it is sent.

    Attributes:
        prefix: A digest of all that comes before the response, if the protocol signs that.
        without: The kinds of provider data that the server has refused, and that are left out.
    """

    request: Request
    options: Options
    body: bytes
    prefix: str
    without: tuple[str, ...]
