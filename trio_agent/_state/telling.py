"""What a follower is told next, given its place in the story and the notes.

A follower is nothing but a `Place`, and a cursor is a place as text. So one that drops and rejoins,
on any worker, goes on just as one that never left.

Notes and entries are merged by the position in the log at which each arose. Notes do not last, and
a follower may miss some. Missed progress is gone. Missed words come from the log in the end, which
is why a place counts how much of each streaming response has been told.

One event comes from neither: the end of a reply whose worker is gone. The log says nothing of that
until another worker takes over, and followers should not have to wait. So the place notes that its
follower `knows_of_loss`, and then what comes next decides:

    what comes next                         what the follower is told
    the same end, from the next worker      nothing, as it has had that
    the cut words that go before that end   any that it has not had
    anything else (the worker is back)      `ReplyStarted` first
"""

import hashlib
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeAlias

from .. import events
from ..errors import InvalidCursor
from ..events import Event
from . import subagents
from .call_states import CallState
from .live import WORDS, Kind, Note, call_of, is_current
from .story import Entry, Story, Streamed

_CURSOR = re.compile(r"(\d{1,19})\.(\d{1,19})\.([01])((?:\.\d{1,19}-\d{1,19})*)\.[0-9a-f]{16}")


class Place(NamedTuple):
    """How far a follower has come.

    Attributes:
        entries: How many entries it has been told.
        note: The number of the last note that it has been told.
        knows_of_loss: Whether it has been told that the worker is gone, and the log has yet to.
        shown: By `Note.key`, each response or start that it has been told ahead of the log, and
            how many characters of it.
    """

    entries: int = 0
    note: int = 0
    knows_of_loss: bool = False
    shown: Mapping[int, int] = {}


Step: TypeAlias = tuple[Event | None, Place]


def next_step(story: Story, notes: Iterable[Note], place: Place, *, is_lost: bool) -> Step | None:
    """The place after the next note or entry, and its event if it has one. None at the end.

    `notes` are those after `place.note`. `is_lost` says that the open reply's worker is gone.
    """
    entry = story.entries[place.entries] if place.entries < len(story.entries) else None
    note = next(iter(notes), None)
    if note is not None and _is_due(story, note, place, entry):
        event, after = _tell_note(story, note, place)
    elif entry is not None:
        event, after = _tell_entry(entry, place)
        if entry.tells_of_loss and place.knows_of_loss:
            is_the_end = isinstance(entry.content, Event) and not entry.frame.above
            return (None, after._replace(knows_of_loss=False)) if is_the_end else (event, after)
    elif is_lost and not place.knows_of_loss:
        return story.end_if_lost(story.log), place._replace(knows_of_loss=True)
    else:
        return None
    if place.knows_of_loss and event is not None:  # The worker was only slow, and is back.
        started = events.ReplyStarted(story.conversation_id, reply_id=event.reply_id)
        return started, place._replace(knows_of_loss=False)
    return event, after


def _is_due(story: Story, note: Note, place: Place, entry: Entry | None) -> bool:
    if entry is None:
        return note.at <= len(story.log.records)
    awaits_start = note.kind == "progress" and place.entries <= story.starts.get(note.key, -1)
    return note.at <= entry.position and not (awaits_start and note.key not in place.shown)


def _tell_note(story: Story, note: Note, place: Place) -> Step:
    after = place._replace(note=note.number)
    if note.at <= story.log.latest.opened_at:
        return None, after
    if note.kind == "progress":
        last = story.ends.get(note.key, len(story.entries) - (not story.is_open))
        has_started = note.key in place.shown or note.key in story.starts
        if not has_started or place.entries > last:
            return None, after
    elif not is_current(story.log, note):  # Then an entry tells of it.
        return None, after

    if note.kind in WORDS:
        return _tell_words(story, note, place)
    frame, call = story.frame_of(note.path[:-1]), call_of(story.log, note)
    if note.kind == "progress":
        progress = events.ToolProgress(call.request, note.text, reply_id=frame.reply_id)
        return frame.around(progress), after
    if call.state is not CallState.CLAIMED or note.key in story.starts:
        return None, after
    started = events.ToolStarted(call.request, reply_id=frame.reply_id)
    return frame.around(started), _having_shown(after, note.key, 0)


def _tell_words(story: Story, note: Note, place: Place) -> Step:
    frame, shown = story.frame_of(note.path), place.shown.get(note.key)
    if shown is None and note.request is not None:
        model, tokens, window = note.request
        message_id = subagents.log_at(story.log, note.path).next_message_id("assistant")
        request = events.RequestStarted(
            model, message_id, tokens=tokens, window=window, reply_id=frame.reply_id
        )
        return frame.around(request), _having_shown(place, note.key, 0)
    after = place._replace(note=note.number)
    if shown != note.offset:
        return None, after
    delta = _delta(note.kind, note.text, frame.reply_id)
    return frame.around(delta), _having_shown(after, note.key, note.offset + len(note.text))


def _tell_entry(entry: Entry, place: Place) -> Step:
    frame, content = entry.frame, entry.content
    if not isinstance(content, Streamed):
        return frame.around(content), place._replace(entries=place.entries + 1)
    key, shown = content.key, place.shown.get(content.key)
    if shown is None and content.opening is not None:
        return frame.around(content.opening), _having_shown(place, key, 0)
    end, shown = 0, shown or 0
    for kind, text in content.words:
        start, end = end, end + len(text)
        if end > shown:
            delta = _delta(kind, text[shown - start :], frame.reply_id)
            return frame.around(delta), _having_shown(place, key, end)
    if shown > end and content.voided is not None:
        return frame.around(content.voided), _having_shown(place, key, 0)
    rest = {other: count for other, count in place.shown.items() if other != key}
    return None, place._replace(entries=place.entries + 1, shown=rest)


def _delta(kind: Kind, text: str, reply_id: str) -> Event:
    return (events.TextDelta if kind == "text" else events.ReasoningDelta)(text, reply_id=reply_id)


def _having_shown(place: Place, key: int, count: int) -> Place:
    return place._replace(shown={**place.shown, key: count})


def cursor_of(story: Story, place: Place) -> str:
    """The place, and a digest that ties it to this conversation as it then was.

    A reply's id is random, so a conversation that is deleted and begun anew has other digests. It
    is no signature: a cursor gives access to nothing that following from the start would not.
    """
    shown = "".join(f".{key}-{count}" for key, count in place.shown.items())
    text = f"{place.entries}.{place.note}.{place.knows_of_loss:d}{shown}"
    last = story.entries[place.entries - 1]
    signed = f"{text} {last.position} {last.frame.reply_id} {story.conversation_id}"
    return f"{text}.{hashlib.blake2b(signed.encode(errors='replace'), digest_size=8).hexdigest()}"


def place_of(story: Story, cursor: str) -> Place:
    if not (match := _CURSOR.fullmatch(cursor)):
        raise InvalidCursor(f"{cursor!r:.99} is not a cursor: pass that of an event from follow()")
    pairs = (pair.split("-") for pair in match[4].split(".")[1:])
    place = Place(int(match[1]), int(match[2]), match[3] == "1", {int(a): int(b) for a, b in pairs})
    if not 0 < place.entries <= len(story.entries) or cursor_of(story, place) != cursor:
        raise InvalidCursor(
            f"the cursor {cursor!r:.99} does not fit conversation {story.conversation_id!r}: it has"
            " been changed, or is from another conversation or from one that has been deleted"
        )
    return place
