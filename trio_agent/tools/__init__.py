"""Ready tools, and helpers for those who write tools."""

from typing import TYPE_CHECKING

__all__ = ["CommandResult", "run_command", "shell"]

if TYPE_CHECKING:
    from ._command import CommandResult, run_command, shell
else:
    # Every program imports this package, for `tool`, and most run no commands.

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from . import _command

        return getattr(_command, name)

    def __dir__():
        return __all__
