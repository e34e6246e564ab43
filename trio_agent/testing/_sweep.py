"""`@sweep`: a pytest test that is explored."""

import functools
import inspect
import shlex
import warnings
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, overload

from ..errors import UsageError
from ._errors import RaceFound
from ._explore import MAX_RUNS, MAX_STEPS, SEEDS, Search

AsyncTest = Callable[..., Awaitable[object]]
Test = Callable[..., None]


@overload
def sweep(test: AsyncTest, /) -> Test: ...
@overload
def sweep(
    *,
    seeds: Iterable[int] = SEEDS,
    max_runs: int = MAX_RUNS,
    max_steps: int = MAX_STEPS,
    simulate: bool = False,
) -> Callable[[AsyncTest], Test]: ...
def sweep(
    test: AsyncTest | None = None,
    /,
    *,
    seeds: Iterable[int] = SEEDS,
    max_runs: int = MAX_RUNS,
    max_steps: int = MAX_STEPS,
    simulate: bool = False,
) -> Test | Callable[[AsyncTest], Test]:
    """Make an async pytest test, with a parameter `race`, the scenario of an `explore`.

    Its other parameters are ordinary fixtures, set up once for all runs. `pytest --race-seeds N`
    raises the number of seeds, and the budget with it; `--race-replay TOKEN` makes one run.
    """
    own_seeds = list(seeds) if isinstance(seeds, Iterable) else []

    def decorate(test: AsyncTest) -> Test:
        parameters = dict(inspect.signature(test).parameters)
        if not inspect.iscoroutinefunction(test) or parameters.pop("race", None) is None:
            raise UsageError("@sweep takes an `async def` test with a parameter named `race`")
        wants_request = "request" in parameters

        @functools.wraps(test)
        def run(*args: Any, **fixtures: Any) -> None:
            __tracebackhide__ = True
            request = fixtures["request"] if wants_request else fixtures.pop("request")
            more = range(request.config.getoption("race_seeds", None) or 0)
            all_seeds = own_seeds + [seed for seed in more if seed not in own_seeds]
            budget = max_runs * len(all_seeds) // max(len(own_seeds), 1)
            search = Search(
                lambda race: test(*args, race=race, **fixtures),
                lambda token: f"pytest {shlex.quote(request.node.nodeid)} --race-replay={token}",
            )
            replay = request.config.getoption("race_replay", None)
            try:
                report = search.run(all_seeds, replay, budget, max_steps, simulate)
            except RaceFound as found:
                if type(found.error).__name__ in ("Skipped", "XFailed"):
                    raise found.error from None  # type: ignore[misc]
                raise found.with_traceback(None) from found.error
            if simulate:
                print(report)  # pytest shows it with -s or -rP.
            for warning in report.warnings:
                _list_in_summary(request, warning)

        # pytest finds the fixtures by the signature.
        parameters.setdefault(
            "request", inspect.Parameter("request", inspect.Parameter.KEYWORD_ONLY)
        )
        run.__signature__ = inspect.Signature(list(parameters.values()))  # type: ignore[attr-defined]
        # Under a module's `pytest.mark.trio`, pytest-trio refuses a plain function without this.
        run._trio_test_runner_wrapped = True  # type: ignore[attr-defined]
        return run

    return decorate if test is None else decorate(test)


def _list_in_summary(request: Any, text: str) -> None:
    """Add to pytest's summary of warnings. `warnings.warn` would fail the test under -Werror."""
    path, line, _ = request.node.location
    message = warnings.WarningMessage(UserWarning(text), UserWarning, path, (line or 0) + 1)
    request.config.hook.pytest_warning_recorded.call_historic(
        kwargs={
            "warning_message": message,
            "when": "runtest",
            "nodeid": request.node.nodeid,
            "location": None,
        }
    )
