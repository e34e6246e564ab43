"""`trio-agent chat`: its flags. The rest needs rich, and is imported only when it runs."""

import argparse
import os
import sys
from typing import Any

import attrs

from ... import models

Model = models.OpenAIChat | models.OpenAIResponses | models.Anthropic

PROTOCOLS: dict[str, type[Model]] = {
    "chat": models.OpenAIChat,
    "responses": models.OpenAIResponses,
    "anthropic": models.Anthropic,
}


@attrs.frozen
class McpServer:
    """An `--mcp` flag, and the `--mcp-header` flags that follow it."""

    address: str
    headers: list[str] = attrs.field(factory=list, repr=False)

    @property
    def is_url(self) -> bool:
        return self.address.startswith(("http://", "https://"))


class _AddHeader(argparse.Action):
    def __call__(self, parser: object, arguments: Any, value: Any, flag: object = None) -> None:
        if not (arguments.mcp and arguments.mcp[-1].is_url):
            raise argparse.ArgumentError(self, "it has to follow the --mcp URL that it is for")
        arguments.mcp[-1].headers.append(value)


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "talk to a model that can use tools; Ctrl-C stops a reply, Ctrl-D exits"
    # An abbreviation that works today would break with the next flag.
    parser = commands.add_parser("chat", help=summary, description=summary, allow_abbrev=False)
    add = parser.add_argument
    add("prompt", nargs="?", help="answer this and exit; without it, piped input is the prompt")
    either = parser.add_mutually_exclusive_group(required=True)
    either.add_argument("--model", metavar="NAME", help="the provider's name for the model")
    either.add_argument("--list", action="store_true", help="list conversations, the latest first")
    add("--protocol", choices=PROTOCOLS, default="chat", help="the server's API (default: chat)")
    add("--base-url", metavar="URL", help="the server (default: the protocol's own provider)")
    add("--instructions", metavar="TEXT", help="the system prompt")
    add(
        "--window",
        type=int,
        metavar="TOKENS",
        help="the model's context window (default: find out)",
    )
    add(
        "--tools",
        action="append",
        default=[],
        metavar="MODULE:NAME",
        help="a tool, a function or a list of them; repeatable",
    )
    add("--shell", action="store_true", help="let the model run the commands that you approve")
    add(
        "--mcp",
        type=McpServer,
        action="append",
        default=[],
        metavar="SERVER",
        help="an MCP server's command line or URL; repeatable",
    )
    add(
        "--mcp-header",
        action=_AddHeader,
        metavar="'NAME: VALUE'",
        help="a header for the --mcp URL before it; ${VARIABLE} is filled in; repeatable",
    )
    add("--conversation", metavar="NAME", help="resume this conversation, or begin it")
    add("--db", metavar="FILE", help="the database (default: ~/.local/share/trio-agent/chats.db)")
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    if os.name != "posix":
        print("trio-agent: chat needs a POSIX system; on Windows, use WSL", file=sys.stderr)
        return 1
    try:
        import rich  # noqa: F401  # Only to see whether it is there.
    except ImportError:
        print("trio-agent: chat needs rich: pip install 'trio-agent[cli]'", file=sys.stderr)
        return 1
    from ._startup import run

    return run(arguments)
