"""The public API, which can only grow. After adding to it: `python -m tests.test_api`."""

import contextlib
import enum
import importlib
import inspect
import io
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import attrs
import pytest

import trio_agent
from trio_agent import Agent, Conversation, ToolCall, ToolContext
from trio_agent.cli import main
from trio_agent.testing import Turn

from .support import Rig

PINNED = Path(__file__).with_name("api.txt")
DOCS = Path(__file__).parents[1] / "docs"
MODULES = ["", "aio", "asgi", "errors", "events", "mcp", "models", "otel", "prices"]
MODULES += ["stores", "testing", "tools"]
EXTRAS = {"mcp": "mcp", "otel": "opentelemetry", "prices": "genai_prices"}
MADE_BY_US = ("Reply", "Race", "Tool", "RaceFound")  # Their constructors are not public.

each_module = pytest.mark.parametrize("short", MODULES)


def load(short):
    if short in EXTRAS:
        pytest.importorskip(EXTRAS[short])
    return importlib.import_module(f"trio_agent.{short}".rstrip("."))


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    public = [
        p.replace(annotation=p.empty)
        for p in parameters
        if not p.name.startswith("_") and p.name not in ("self", "cls")
    ]
    return str(inspect.Signature(public))


def members(kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("trio_agent")]
    return sorted({name for base in ours for name in vars(base) if not name.startswith("_")})


def surface(module):
    """Each public thing, as a line and the object that has to have a docstring."""
    for name in module.__all__:
        value, path = getattr(module, name), f"{module.__name__}.{name}"
        if inspect.ismodule(value):
            continue
        if not inspect.isclass(value):
            yield path + signature(value), value
        elif issubclass(value, enum.Enum):
            yield f"{path}: {' '.join(f'{member.name}={member}' for member in value)}", value
        else:
            has_own = value.__init__.__module__ if inspect.isfunction(value.__init__) else "typing"
            public = name not in MADE_BY_US and has_own != "typing"
            yield path + (signature(value.__init__) if public else ""), value
            fields = attrs.fields_dict(value) if attrs.has(value) else {}
            for key in members(value):
                member = getattr(value, key)
                if callable(member) and key not in fields:
                    prefix = "async " if inspect.iscoroutinefunction(member) else ""
                    yield f"{path}.{key}{signature(member)} {prefix}".rstrip(), member
                else:
                    yield f"{path}.{key}", member if isinstance(member, property) else value


def pinned(module):
    pattern = rf"(?m)^{re.escape(module.__name__)}\.(?!(?:{'|'.join(MODULES[1:])})\.).*"
    return re.findall(pattern, PINNED.read_text())


def flags():
    def help_of(*command):
        exits_well = pytest.raises(SystemExit, match=r"^0$")
        with contextlib.redirect_stdout(io.StringIO()) as text, exits_well:
            main([*command, "--help"])
        return text.getvalue()

    for command in ([], ["demo"], ["chat"]):
        found = sorted(set(re.findall(r"(?m)^  (?:-\w(?: \S+)?, )?(--[\w-]+)", help_of(*command))))
        yield " ".join(["trio-agent", *command, *found])


def test_these_are_all_the_public_modules():
    found = {info.name for info in pkgutil.iter_modules(trio_agent.__path__)}
    assert {name for name in found if not name.startswith("_")} == {*MODULES[1:], "cli"}


@each_module
def test_names_and_arguments_are_as_pinned(short):
    module = load(short)
    assert [line for line, _ in surface(module)] == pinned(module)


def test_flags_are_as_pinned():
    assert list(flags()) == re.findall(r"(?m)^trio-agent.*", PINNED.read_text())


@each_module
def test_everything_has_a_docstring_and_is_in_the_reference(short):
    module = load(short)
    assert [line for line, value in surface(module) if not inspect.getdoc(value)] == []
    reference = (DOCS / "api.md").read_text().split(f"## `{module.__name__}`")[1].split("\n## ")[0]
    names = [name for name in module.__all__ if not inspect.ismodule(getattr(module, name))]
    assert [name for name in names if not re.search(rf"`(await )?{name}\b", reference)] == []


def test_the_core_imports_nothing_heavy(tmp_path):
    code = "import sys, trio_agent.models, trio_agent.stores, trio_agent.asgi; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True, cwd=tmp_path).split()
    assert not {"asyncio", "pydantic", "psycopg", "mcp", "cattrs", "pytest"} & set(loaded)


async def test_reprs_are_short_and_telling():
    rig = Rig(Turn(text="hi"))
    async with rig.agent.reply("hi", conversation := Conversation(id="chat")) as reply:
        await reply.wait()
    assert repr(Agent) == "<class 'trio_agent.Agent'>"
    assert repr(rig.agent).endswith("with tools ['write', 'read']>")
    assert repr(conversation) == "<Conversation 'chat' with 2 messages>"
    assert repr(reply) == f"<Reply {reply.id!r} completed>"
    assert repr(rig.seen[2]) == "TextDelta(text='hi')"


async def test_a_tool_can_be_called_by_itself():
    context = ToolContext(ToolCall("a", "write"), {}, None)
    assert await Rig().agent.tools[0](context) == "result of a"


if __name__ == "__main__":
    lines = [line for short in MODULES for line, _ in surface(load(short))]
    PINNED.write_text("\n".join([*lines, *flags(), ""]))
