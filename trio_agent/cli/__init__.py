"""The `trio-agent` command."""

import argparse
import importlib.metadata
import os
import sys
from collections.abc import Sequence

from . import _chat, _demo_flags

__all__ = ["main"]

# Each has `register(commands)`, which adds its parser and sets `run` to a function of the parsed
# arguments that returns the exit status.
_COMMANDS = (_chat, _demo_flags)


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line `argv` (by default the process's), and return the exit status."""
    arguments = _parser().parse_args(argv)
    try:
        status: int = arguments.run(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # As in `trio-agent demo | head`. Python flushes stdout at exit, and would complain then.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return status


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="trio-agent",
        description="An LLM's tool-calling loop for trio, which can be stopped at any instant.",
    )
    version = importlib.metadata.version("trio-agent")
    parser.add_argument("--version", action="version", version=f"%(prog)s {version}")
    commands = parser.add_subparsers(title="commands", required=True)
    for command in _COMMANDS:
        command.register(commands)
    return parser
