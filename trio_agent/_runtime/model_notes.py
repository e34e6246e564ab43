"""What the replies of one `trio.run` have learnt about the models that they use.

Many applications make an agent for each request, and share only the model. So the notes go with
the model. It may be a user's own object, which we can neither change nor hash.
"""

import math

import trio

from .._data.model import Model

_MOST_MODELS = 1000  # An application may make a model for each user. We forget the oldest.


class ModelNotes:
    """Owns what is known of one model.

    Attributes:
        model: Kept so that no other object can get its `id`.
        rests_until: It has just failed, so until this time the fallbacks go first.
        window: The tokens that it takes, as an overflow has stated.
        guesses: The same from overflows that did not say, by conversation id, or for all by None.
        cuts_requests: We have warned that its server seems to cut requests short.
    """

    rests_until = -math.inf
    window: int | None = None
    cuts_requests = False

    def __init__(self, model: Model) -> None:
        self.model = model
        self.guesses: dict[str | None, int] = {}


_notes = trio.lowlevel.RunVar[dict[int, ModelNotes]]("trio_agent model notes")


def read_notes(model: Model) -> ModelNotes:
    """The model's notes, which may be blank. To change them, use `edit_notes`."""
    return _notes.get({}).get(id(model)) or ModelNotes(model)


def edit_notes(model: Model) -> ModelNotes:
    _notes.set(known := _notes.get({}))
    notes = known.pop(id(model), ModelNotes(model))
    known[id(model)] = notes
    if len(known) > _MOST_MODELS:
        del known[next(iter(known))]
    return notes
