"""`trio-agent demo`: its flags. The rest imports the test helpers, which are slow to load."""

import argparse


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "stop a reply in the middle of its tools, and carry on (scripted model, offline)"
    parser = commands.add_parser("demo", help=summary, description=summary)
    parser.add_argument(
        "which",
        nargs="?",
        choices=["race"],
        help="instead, find, explain and replay a cancellation race in a naive scheduler",
    )
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    from ._demo import run

    return run(arguments)
