import pytest
from commands import write_project


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A working folder with small.yaml and its data."""
    write_project(tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path
