"""`EventQueue`: how a reply's events reach its observers and its readers."""

from collections import deque
from collections.abc import Callable, Sequence
from types import CoroutineType
from typing import NamedTuple

import attrs
import trio

from .._text import Excerpt
from ..errors import UsageError
from ..events import Event, ReasoningDelta, SubagentEvent, TextDelta, ToolCallDelta, ToolProgress

Observer = Callable[[Event], object]

BUFFER = 256  # Unread events at which the model's stream pauses.
PROGRESS_BYTES = 64 * 1024  # Unread progress of one call.
_STEPS_PER_EVENT = 2  # At most, for a prompt reader: trio may run it before or after us.
_QUICK_READS = 31  # The most reads in a row that check for cancellation and do not yield.
_FROM_TOOLS = frozenset({ToolProgress, SubagentEvent})


class _Joined(NamedTuple):
    """An unread event whose text later events of its kind add to."""

    key: tuple[str, ...]  # Where it comes from: see `_queue_or_join`.
    kind: object  # That of the innermost event.
    first: Event
    text: Excerpt


def _kind_of(event: Event) -> object:
    return event.call_id if isinstance(event, ToolCallDelta) else type(event)


def _with_text(event: Event, text: str) -> Event:
    if isinstance(event, SubagentEvent):
        return attrs.evolve(event, event=_with_text(event.event, text))
    return attrs.evolve(event, text=text)  # type: ignore[call-arg]  # Only these are joined.


class EventQueue:
    """Owns a reply's unread events, and tells the observers of each event as it is published.

    Observers and readers get the events in the order of publishing. Only the model is held up by a
    slow reader, when `is_full`. Tools are not, so the text that they stream is joined while it
    is unread: progress always, and a sub-agent's deltas once the queue is full. In a `Runner`
    there may be no reader at all, so the model's own deltas are joined in the same way.

    A *discarder* is a task in `Reply.wait()`. While one is asleep, an event is queued only if a
    reader is waiting too. Then both wake, and the discarder drops what the reader has not taken.
    """

    def __init__(
        self, observers: Sequence[Observer], on_error: Callable[[BaseException], None]
    ) -> None:
        self._observers = observers
        self._on_error = on_error
        self._unobserved: list[Event] = []
        self._unread: deque[Event | _Joined] = deque()
        self._joined: dict[tuple[str, ...], _Joined] = {}
        self._readers = trio.lowlevel.ParkingLot()
        self._writers = trio.lowlevel.ParkingLot()
        self._discarders = trio.lowlevel.ParkingLot()
        self._quick_reads = 0
        self._closed = False
        self._waits_for_readers = True

    def publish(self, *events: Event) -> None:
        """Never waits and never raises, so it is safe to call in the middle of a change."""
        is_unwanted = self._discarders and not self._readers
        if not is_unwanted:
            self._queue(events)
        if self._observers:
            self._observe(events)

    def _queue(self, events: Sequence[Event]) -> None:
        for event in events:
            if type(event) in _FROM_TOOLS or not self._waits_for_readers:
                self._queue_or_join(event)
            else:
                self._unread.append(event)
        if self._readers:
            self._wake_readers()

    def _wake_readers(self) -> None:
        self._readers.unpark_all()
        if self._discarders:
            self._discarders.unpark_all()

    def _queue_or_join(self, event: Event) -> None:
        key: tuple[str, ...] = ()  # The calls and the sub-agents on the way to the source.
        inner = event
        while isinstance(inner, SubagentEvent):
            key, inner = (*key, inner.call.id, inner.event.reply_id), inner.event
        if isinstance(inner, ToolProgress):
            self._join((*key, inner.call.id), event, inner, PROGRESS_BYTES)
            return
        # A sub-agent's events have to stay in order, so any other kind ends a run of its deltas.
        if key in self._joined and self._joined[key].kind != _kind_of(inner):
            del self._joined[key]
        if isinstance(inner, TextDelta | ReasoningDelta | ToolCallDelta) and (
            len(self._unread) >= BUFFER or key in self._joined
        ):
            self._join(key, event, inner, None)
        else:
            self._unread.append(event)

    def _join(
        self,
        key: tuple[str, ...],
        event: Event,
        inner: ToolProgress | TextDelta | ReasoningDelta | ToolCallDelta,
        limit: int | None,
    ) -> None:
        joined = self._joined.get(key)
        if joined is None:
            joined = self._joined[key] = _Joined(key, _kind_of(inner), event, Excerpt(limit))
            self._unread.append(joined)
        joined.text.add(inner.text)

    def _observe(self, events: Sequence[Event]) -> None:
        # An observer may cause an event, by interrupt_call(). That one waits for its turn, so
        # that all observers see the same order.
        is_observing = bool(self._unobserved)
        self._unobserved += events
        if is_observing:
            return
        for event in self._unobserved:  # It may grow meanwhile.
            for observer in self._observers:
                try:
                    returned = observer(event)
                    if isinstance(returned, CoroutineType):
                        returned.close()
                        raise UsageError(f"observers cannot be async, as {observer!r} is")
                except BaseException as error:  # The reply raises it once it has closed.
                    self._on_error(error)
        self._unobserved.clear()

    def close(self) -> None:
        self._closed = True
        self._wake_readers()

    def is_full(self) -> bool:
        return len(self._unread) >= BUFFER and self._waits_for_readers

    def stop_waiting_for_readers(self) -> None:
        self._waits_for_readers = False
        self._writers.unpark_all()

    async def wait_for_room(self) -> None:
        await self._writers.park()

    async def let_reader_catch_up(self) -> None:
        """Yield for as long as a reader is taking events, and no longer.

        A reader runs in a task of its own, so even a prompt one lags a few steps behind.
        Suppose that it calls `stop_after_round` when it sees a round's last event. Without this
        wait, the next round would have begun by then.

        We do not wait for a reader that is far behind. "Far" is two buffers, because one burst of
        deltas can put a prompt reader a whole buffer behind.
        """
        if self._discarders:
            # Under `Reply.wait()` the queue is empty, so the loop below would not yield. But an
            # observer may have woken a task that wants to stop this reply, such as the reader of
            # a sub-agent's parent. That task needs a turn before the next tool or request starts.
            await trio.lowlevel.checkpoint()
        idle_steps = 0
        while 0 < len(self._unread) <= 2 * BUFFER and idle_steps < _STEPS_PER_EVENT:
            before = len(self._unread)
            await trio.lowlevel.checkpoint()
            idle_steps = 0 if len(self._unread) < before else idle_steps + 1

    async def receive(self) -> Event | None:
        """The next event, or None after the last. If this is cancelled, no event is taken.

        A tick of trio's loop costs more than an event does. So a reader that has just waited, or
        that has a backlog, takes several events before it lets other tasks run again.
        """
        if self._quick_reads and (self._unread or self._closed):
            self._quick_reads -= 1
            await trio.lowlevel.checkpoint_if_cancelled()
        elif self._unread or self._closed:
            await trio.lowlevel.checkpoint()
            self._quick_reads = _QUICK_READS if len(self._unread) > _QUICK_READS else 0
        while not self._unread:
            if self._closed:
                return None
            await self._readers.park()
            self._quick_reads = _QUICK_READS
        event = self._unread.popleft()
        if self._writers and len(self._unread) <= BUFFER // 2:
            self._writers.unpark_all()
        if isinstance(event, _Joined):
            if self._joined.get(event.key) is event:
                del self._joined[event.key]
            return _with_text(event.first, str(event.text))
        return event

    async def discard(self) -> None:
        """Drop events until after the last."""
        await trio.lowlevel.checkpoint_if_cancelled()
        if self._closed:  # Otherwise, parking is what yields.
            await trio.lowlevel.cancel_shielded_checkpoint()
        while True:
            self._unread.clear()
            self._joined.clear()
            self._writers.unpark_all()
            if self._closed:
                return
            await self._discarders.park()
