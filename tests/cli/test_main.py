import importlib.metadata
import os
import subprocess
import sys

import pytest

from trio_agent.cli import main


def test_the_script_is_main():
    (script,) = importlib.metadata.entry_points(group="console_scripts", name="trio-agent")
    assert script.load() is main


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"trio-agent {importlib.metadata.version('trio-agent')}\n"


@pytest.mark.parametrize("argv", [[], ["dance"]])
def test_a_missing_or_unknown_command_names_the_known_ones(argv, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(argv)
    assert "demo" in capsys.readouterr().err


def test_a_closed_pipe_ends_the_module_quietly(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as stdout:
        process = subprocess.run(
            [sys.executable, "-m", "trio_agent", "demo"],
            stdout=stdout,
            stderr=subprocess.PIPE,
            cwd=tmp_path,
        )
    assert (process.returncode, process.stderr) == (141, b"")
