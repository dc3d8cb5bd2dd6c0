import shlex

import pytest

from quantir.cli.main import main


@pytest.fixture
def quantir(folder, monkeypatch, capsys):
    """Runs a command line in the module's `folder`, checks its exit status, and returns what it printed."""
    monkeypatch.chdir(folder)

    def run(line, status=0):
        try:
            actual = main(shlex.split(line))
        except SystemExit as stop:
            actual = stop.code
        printed = capsys.readouterr()
        assert actual == status, printed.err
        return printed

    return run
