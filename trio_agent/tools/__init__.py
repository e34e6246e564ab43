"""Ready tools, and helpers for those who write tools."""

from ._command import CommandResult, run_command, shell

__all__ = ["CommandResult", "run_command", "shell"]
