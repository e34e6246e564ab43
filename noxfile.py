"""All checks: `nox`. One of them: `nox -s tests-3.13 -- -k demo`. The list: `nox -l`."""

import argparse
import contextlib
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import nox
from packaging.requirements import Requirement

nox.needs_version = ">=2026.10.20"  # It looks past a pyenv shim that does not run.
nox.options.default_venv_backend = "uv|virtualenv"
nox.options.download_python = "never"
nox.options.error_on_missing_interpreters = False

# Each session reads this file again in a process of its own, whose arguments name that session.
# So the first process notes in the environment whether anything has been left out.
choices = {*sys.argv[1:], *(name for name in os.environ if name.startswith("NOX"))}
if choices <= {"--error-on-missing-interpreters"}:
    os.environ["TRIO_AGENT_WHOLE_MATRIX"] = "1"
WHOLE_MATRIX = "TRIO_AGENT_WHOLE_MATRIX" in os.environ

# pyenv's shims run only the versions that are active, so offer nox the real directories as well.
PYENV = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), *map(str, PYENV.glob("versions/*/bin"))])

PYPROJECT = nox.project.load_toml("pyproject.toml")
PYTHONS = nox.project.python_versions(PYPROJECT)
THIS_PYTHON = "{}.{}".format(*sys.version_info)
EXTRAS = PYPROJECT["project"].get("optional-dependencies", {})
WITH_EXTRAS = f".[{','.join(EXTRAS)}]"

# Unless one is named, the sessions run side by side, one for each core. Suites that share a core
# slow each other down: with six on two cores, each takes a fifth more CPU.
CORES = os.cpu_count() or 1
if not {"-s", "--session", "--sessions"} & set(sys.argv):
    nox.options.parallel = CORES
# Each of pytest's workers imports and collects everything anew. That pays only for a session that
# has the cores to itself. One that was named does. So does `bare`, which is defined last, if the
# other long suites fill the cores evenly and leave it to run after them.
WORKERS = ("--numprocesses=auto", "--maxprocesses=4", "--dist=loadfile")
ALONE = "--parallel-worker" not in sys.argv
OTHERS = [each for each in PYTHONS if each != THIS_PYTHON and shutil.which(f"python{each}")]
LAST_IS_ALONE = ALONE or len(["oldest", *OTHERS, "bare"]) % CORES == 1

MEMORY = "/dev/shm"
# When pytest finds plugins by itself, it rewrites the asserts in each module of their packages. For
# ours, hypothesis and anyio, that takes seconds in a new environment. So each plugin that the tests
# need is listed here, by the name of its module or its entry point.
PLUGINS = ("_trio_agent_pytest", "pytest_trio.plugin", "hypothesispytest", "xdist.plugin")

MCP_SERVERS = [
    "@modelcontextprotocol/sdk@1.32.3",
    "@modelcontextprotocol/server-everything@2026.8.31",
    "@modelcontextprotocol/server-filesystem@2026.8.31",
    "@modelcontextprotocol/server-memory@2026.8.31",
]
FRONT_ENDS = ["@ag-ui/client@1.0.5", "ai@7.1.5", "ai-6@npm:ai@6.0.347"]
# This SDK crashes on the discovery probe. It does not work with the newest anyio or pydantic.
OLD_MCP_SDK = ["mcp==1.9.0", "anyio==4.9.*", "pydantic==2.12.*"]

HAS_PY_TYPED = """
import importlib.resources
assert (importlib.resources.files("trio_agent") / "py.typed").is_file(), "the wheel lacks py.typed"
"""


def group(name: str) -> tuple[str, ...]:
    return nox.project.dependency_groups(PYPROJECT, name)


def run_pytest(session: nox.Session, *arguments: str) -> None:
    # Many tests start Python. Without bytecode, each would compile trio and httpx anew.
    session.env["PYTHONDONTWRITEBYTECODE"] = ""
    plugins = ["--disable-plugin-autoload", *(f"-p{name}" for name in PLUGINS)]
    # The default mode puts the checkout first on sys.path, where it hides the installed package.
    session.run("pytest", "--import-mode=append", *plugins, *arguments)


def memory_can_hold_files() -> bool:
    return (
        sys.platform == "linux"
        and os.access(MEMORY, os.W_OK)
        and shutil.disk_usage(MEMORY).free > 2**30
        and not os.statvfs(MEMORY).f_flag & os.ST_NOEXEC  # Some tests write programs.
    )


@contextlib.contextmanager
def files_in_memory(session: nox.Session) -> Iterator[None]:
    """In a whole run, keep the tests' temporary files in memory if the system offers that.

    The sweeps of stores make thousands of commits, which take twice as long on a disk. `bare` does
    without this, so that the stores are tested on a real disk too. The files are removed even
    after a failure. To look at them, run that session by name.
    """
    if WHOLE_MATRIX and memory_can_hold_files():
        with tempfile.TemporaryDirectory(dir=MEMORY) as directory:
            session.env["TMPDIR"] = directory
            yield
    else:
        yield


def tests_that_bare_may_skip() -> set[str]:
    """Those with an `importorskip`, here or in their folder's helpers, that may be for an extra."""
    names = [*sys.stdlib_module_names, *(Requirement(text).name for text in group("test"))]
    installed = "|".join(names)
    skips = re.compile(rf'importorskip\((?!"({installed})["\.])')
    files = (path for path in Path("tests").rglob("*.py") if skips.search(path.read_text("utf-8")))
    return {str(path if path.name.startswith("test_") else path.parent) for path in files}


def at_lower_bound(text: str) -> str:
    requirement = Requirement(text)
    if not any(clause.operator == ">=" for clause in requirement.specifier):
        raise ValueError(f"the dependency {text!r} needs a lower bound, written with >=")
    return text.replace(">=", "==", 1)


@nox.session(allow_parallel=True)
def lint(session: nox.Session) -> None:
    """Check style, formatting and the direction of imports."""
    session.install(*group("lint"))
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("lint-imports", "--no-cache", "--no-logo")


@nox.session(python=PYTHONS[0], allow_parallel=True)
def oldest(session: nox.Session) -> None:
    """Test with each direct dependency at the lowest version that we allow."""
    dependencies = list(PYPROJECT["project"]["dependencies"])
    for extra in EXTRAS.values():
        dependencies += extra
    session.install(WITH_EXTRAS, *map(at_lower_bound, dependencies), *group("test"))
    with files_in_memory(session):
        run_pytest(session, *(WORKERS if ALONE else ()), *session.posargs)


# This Python comes last, because its session is a short one in a whole run.
@nox.session(python=sorted(PYTHONS, key=THIS_PYTHON.__eq__), allow_parallel=True)
def tests(session: nox.Session) -> None:
    """Test the installed package, with all extras."""
    session.install(WITH_EXTRAS, *group("test"))
    arguments = [*(WORKERS if ALONE else ()), *session.posargs]
    if session.python == THIS_PYTHON and WHOLE_MATRIX:
        # `bare` runs all the others, on this Python and with these versions of the dependencies.
        arguments = sorted(tests_that_bare_may_skip())
    with files_in_memory(session):
        run_pytest(session, *arguments)


@nox.session(allow_parallel=True)
def types(session: nox.Session) -> None:
    """Check the annotations, and that the wheel offers them to its users."""
    session.install(WITH_EXTRAS, *group("types"))
    session.run("mypy")
    session.run("python", "-I", "-c", HAS_PY_TYPED, log=False)


@nox.session(allow_parallel=True)
def bare(session: nox.Session) -> None:
    """Test the installed package without extras."""
    session.install(".", *group("test"))
    run_pytest(session, *(WORKERS if LAST_IS_ALONE else ()), *session.posargs)


@nox.session(default=False)
def races(session: nox.Session) -> None:
    """Sweep our own promises with 100,000 injected stops, or: nox -s races -- --runs=1000000"""
    parser = argparse.ArgumentParser(prog="nox -s races --", allow_abbrev=False)
    parser.add_argument("--runs", type=int, default=100_000, help="the least to inject")
    options, for_pytest = parser.parse_known_args(session.posargs)
    if options.runs < 1:
        parser.error("--runs must be at least 1")
    session.env["TRIO_AGENT_RACES"] = str(options.runs)  # tests/races fails on fewer.
    session.install(".", *group("test"))
    run_pytest(session, "-q", "-n", "auto", "--dist=worksteal", "tests/races", *for_pytest)


@nox.session(default=False)
def integration(session: nox.Session) -> None:
    """Test real workers, MCP servers and a browser. Needs npm, Chromium and PostgreSQL."""
    servers = Path(session.create_tmp()).resolve() / "mcp-servers"
    session.env["TRIO_AGENT_INTEGRATION"] = "1"
    session.env["TRIO_AGENT_MCP_SERVERS"] = session.env["TRIO_AGENT_FRONT_ENDS"] = str(servers)
    session.install(".[mcp,postgres]", *group("test"), *group("integration"))
    session.install("--target", str(servers / "old-sdk"), *OLD_MCP_SDK)
    options = ("--no-package-lock", "--ignore-scripts", "--no-audit", "--no-fund")
    session.run_install(
        "npm", "install", "--prefix", servers, *options, *MCP_SERVERS, *FRONT_ENDS, external=True
    )
    run_pytest(session, "tests/integration", *session.posargs)


@nox.session(default=False)
def bench(session: nox.Session) -> None:
    """Measure our cost beside a bare loop and two peers. The options: nox -s bench -- --help"""
    session.install(".[postgres]", *group("bench"))
    session.run("python", "-m", "tests.benchmarks", *session.posargs, stderr=None)
    if not session.posargs:
        session.run("python", "-m", "tests.benchmarks.compaction")


@nox.session(default=False)
def live(session: nox.Session) -> None:
    """Test against a real OpenAI-compatible server: nox -s live -- BASE_URL [MODEL]"""
    if len(session.posargs) not in (1, 2):
        session.error("usage: nox -s live -- BASE_URL [MODEL]")
    names = ("TRIO_AGENT_LIVE_URL", "TRIO_AGENT_LIVE_MODEL")
    session.env.update(zip(names, session.posargs, strict=False))
    session.install(".", *group("test"))
    run_pytest(session, "-v", "tests/models/test_live.py")
