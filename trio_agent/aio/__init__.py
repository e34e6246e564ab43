"""Using the library from asyncio.

trio runs as a guest of the asyncio loop: on the same thread, one tick in each callback (`_guest`).
So synchronous calls, such as `Reply.interrupt`, cross over as they are. Only waiting has to be
translated, and with it cancellation, which asyncio delivers once and trio until it is obeyed.

- asyncio waits for trio in `_jobs`, on which `_blocks`, `_reading` and `_responses` are built.
- trio waits for asyncio in `_calling`.

Most of the care goes into the turns of the loop that lie between a cause on one side and its effect
on the other. A tool must not start in such a gap.
"""

from .._names import publish as _publish
from ._bridge import Bridge
from ._calling import in_asyncio

__all__ = ["Bridge", "in_asyncio"]

_publish(globals())
