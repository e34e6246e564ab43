"""`Compaction`: the setting that keeps a conversation within its model's window."""

import attrs

from .._checks import check_count
from .model import Model, check_model


@attrs.frozen(eq=False)
class Compaction:
    """For `Agent(compaction=)`: send the model less, when the conversation nears its window.

    Attributes:
        window: The tokens that the model takes, input and output together. Without it, or if it is
            too high, the first overflow teaches it.
        model: The one that writes summaries. By default, the one that is about to be asked.
    """

    window: int | None = None
    model: Model | None = None

    def __attrs_post_init__(self) -> None:
        check_count("Compaction.window", self.window, least=1, optional=True)
        if self.model is not None:
            check_model(self.model)
