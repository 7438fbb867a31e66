import io
import signal

import pandas as pd
import pytest
from commands import run, write_project


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A working folder with small.yaml and its data."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
    write_project(tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def output(project, capsys):
    """Runs a command, and gives what it printed to the stream named `on`: by default its result or error."""

    def printed(*arguments, status=0, on=None):
        capsys.readouterr()
        assert run(*arguments) == status
        return getattr(capsys.readouterr(), on or ("err" if status else "out"))

    return printed


@pytest.fixture
def predict(output):
    return lambda *arguments: pd.read_csv(io.StringIO(output("predict", *arguments)))
