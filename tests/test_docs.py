"""Runs the examples of README.md and of every page under docs/.

The words after a block's opening fence say what is done with it:

    python              It runs. The blocks of a page run in order and share one `__main__`. They
                        may call `trio.run`, or use `await` at the top level.
    python needs=NAME   Likewise, but the rest of the page is skipped if NAME cannot be imported.
    python real-clock   It runs on the real clock, for a database or a process. May follow needs=.
    python fragment     It is only compiled.
    text output         It must equal what the last `python` block printed. `...` matches anything.

A page runs in an empty temporary directory, on a mock clock that jumps whenever all tasks wait. A
task that waits for a thread or a process counts as waiting, so keep those out of timeouts.

No example reaches a provider. The HTTP models of `trio_agent.models` are replaced by a stand-in,
which checks its arguments against the real signature and then plays a script. That is "Hello." to
every request, until a comment in the page gives another, for the models made after it:

    <!-- model: [Turn(calls=[ToolCall("c1", "search", '{"query": "x"}')]), Turn(text="Done.")] -->
"""

import ast
import contextlib
import doctest
import inspect
import io
import itertools
import re
import sys
import textwrap
import types
from pathlib import Path

import pytest
import trio
import trio.testing

import trio_agent
import trio_agent.models
from trio_agent.testing import ScriptedModel, Turn

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]

PIECE = re.compile(
    r"^ *(?P<fence>`{3,})(?P<info>[^\n`]*)\n(?P<body>.*?)^ *(?P=fence)$"
    r"|^<!-- model:(?P<script>.*?)-->",
    re.MULTILINE | re.DOTALL,
)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


class PageRunner:
    def __init__(self, monkeypatch):
        self.script = itertools.repeat(Turn(text="Hello."))
        self.printed = None
        self.real_clock = False
        self.module = types.ModuleType("__main__")
        # Annotations and dataclasses look their module up by name.
        monkeypatch.setitem(sys.modules, "__main__", self.module)

        real_run = trio.run

        def run(*args, clock=None, **kwargs):
            if clock is None and not self.real_clock:
                clock = trio.testing.MockClock(autojump_threshold=0)
            return real_run(*args, clock=clock, **kwargs)

        monkeypatch.setattr(trio, "run", run)
        for name in trio_agent.models.__all__:
            if hasattr(real := getattr(trio_agent.models, name), "__aenter__"):
                monkeypatch.setattr(trio_agent.models, name, self.stand_in_for(real))

    def stand_in_for(self, real):
        runner = self

        class StandIn(ScriptedModel, contextlib.AbstractAsyncContextManager):
            def __init__(self, *args, **kwargs):
                inspect.signature(real).bind(*args, **kwargs)
                super().__init__(runner.script)

            async def __aexit__(self, *exc_info):
                pass

        return StandIn

    def run_page(self, text, filename="<page>"):
        for piece in PIECE.finditer(text):
            if piece["script"]:
                self.script = eval(piece["script"].strip(), {**vars(trio_agent), "Turn": Turn})
                continue
            line = text.count("\n", 0, piece.start()) + 1
            body = textwrap.dedent(piece["body"])
            # The padding makes a traceback point at the page's own line.
            source = "\n" * line + body
            self.real_clock = piece["info"].endswith(" real-clock")
            match piece["info"].removesuffix(" real-clock").split():
                case ["python"]:
                    self.execute(source, filename)
                case ["python", word] if word.startswith("needs="):
                    pytest.importorskip(word.removeprefix("needs="))
                    self.execute(source, filename)
                case ["python", "fragment"]:
                    self.compile(source, filename)
                case ["text", "output"]:
                    self.compare(body, f"{filename}:{line}")
                case ["python" | "py" | "python3", *_] | ["text", _, *_]:
                    pytest.fail(f"{filename}:{line}: unknown kind of block {piece['info']!r}")

    def compile(self, source, filename):
        return compile(source, filename, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)

    def execute(self, source, filename):
        code = self.compile(source, filename)
        with contextlib.redirect_stdout(io.StringIO()) as stdout:
            if code.co_flags & inspect.CO_COROUTINE:
                trio.run(eval, code, vars(self.module))
            else:
                exec(code, vars(self.module))
        self.printed = stdout.getvalue()

    def compare(self, expected, where):
        assert self.printed is not None, f"{where}: output without an example"
        printed, self.printed = self.printed, None
        expected, printed = (
            "\n".join(map(str.rstrip, text.strip().splitlines())) for text in (expected, printed)
        )
        if not doctest.OutputChecker().check_output(expected, printed, doctest.ELLIPSIS):
            assert printed == expected, where


@pytest.fixture
def runner(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    return PageRunner(monkeypatch)


@each_page
def test_examples(page, runner):
    runner.run_page(page.read_text(encoding="utf-8"), str(page))


@each_page
def test_links_lead_to_files(page):
    prose = PIECE.sub("", page.read_text(encoding="utf-8"))
    targets = re.findall(r"\]\((?!\w+:)([^)#]+)", re.sub(r"`[^`]*`", "", prose))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@each_page
def test_links_lead_to_headings(page):
    def anchors(path):
        headings = re.findall(r"(?m)^#+ (.*)", PIECE.sub("", path.read_text(encoding="utf-8")))
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    links = re.findall(r"\]\(([\w./]*)#([^)]+)\)", page.read_text(encoding="utf-8"))
    assert [
        (to, at) for to, at in links if at not in anchors(page.parent / (to or page.name))
    ] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    names = [f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md")]
    assert [name for name in names if f"]({name})" not in readme] == []


def test_ci_runs_the_readme_s_command():
    (command,) = re.findall(r"^python .*-m nox$", PAGES[0].read_text(encoding="utf-8"), re.M)
    assert f"\n{command} " in (ROOT / ".ci" / "run").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("page", "error"),
    [
        ("```python\n1 / 0\n```", ZeroDivisionError),
        ("- item\n  ```python\n  1 / 0\n  ```", ZeroDivisionError),
        ("```python\nimport trio\nawait trio.sleep(3600)\n1 / 0\n```", ZeroDivisionError),
        ("```python fragment\n1 /\n```", SyntaxError),
        ("```python\nprint(1)\n```\n```text output\n2\n```", AssertionError),
        ("```python fragmnet\n```", pytest.fail.Exception),
        ("```python\nfrom trio_agent.models import *\nOpenAIChat('m', url='')\n```", TypeError),
    ],
)
def test_a_wrong_example_is_caught(page, error, runner):
    with pytest.raises(error):
        runner.run_page(page)
