import signal
from pathlib import Path

import pandas as pd
import pytest
from commands import launch, results, run, write_project

METHODS = ["own_methods:WatchedNICE", "own_methods:WatchedFDR", "er"]
SWEEP = f"compare small.yaml --threads 1 --out out --methods {' '.join(METHODS)}"

pytestmark = pytest.mark.usefixtures("project")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    write_project(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        assert run(SWEEP) == 0
    return results(folder / "out")


def test_a_killed_sweep_goes_on_from_its_last_episode_to_the_same_results(unbroken):
    Path("kill").touch()
    assert launch(SWEEP).wait() == -signal.SIGKILL
    Path("kill").unlink()
    assert run(SWEEP) == 0
    assert Path("episodes.log").read_text() == "01" + "12" + "012"
    pd.testing.assert_frame_equal(results("out"), unbroken)


def test_ctrl_c_keeps_finished_runs_and_episodes_whatever_the_methods_order(unbroken):
    backwards = f"compare small.yaml --threads 1 --out out --methods {' '.join(METHODS[::-1])}"
    Path("interrupt").touch()
    assert run(backwards) == 130
    assert results("out")["method"].tolist() == ["er"]
    Path("interrupt").unlink()
    assert run(backwards) == 0
    assert Path("episodes.log").read_text() == "01" + "12" + "012"
    pd.testing.assert_frame_equal(results("out"), unbroken)


def test_two_workers_give_the_same_results_while_other_runs_fail_and_crash(unbroken, capfd):
    assert run(f"{SWEEP.replace('--methods', '--methods own_methods:Raises own_methods:Dies')} --jobs 2") == 1
    errors = [line for line in capfd.readouterr().err.splitlines() if line.startswith("error:")]
    assert "RuntimeError: out of luck" in errors[0] and "SIGKILL" in errors[1]
    assert "out of luck" in Path("out/report.html").read_text()
    pd.testing.assert_frame_equal(results("out"), unbroken)


def test_two_sweeps_into_one_folder_do_each_run_once(unbroken):
    sweeps = [launch(SWEEP), launch(SWEEP)]
    assert [sweep.wait() for sweep in sweeps] == [0, 0]
    assert sorted(Path("episodes.log").read_text()) == sorted("012" * 2)
    pd.testing.assert_frame_equal(results("out"), unbroken)


def test_a_job_array_gives_the_same_results(unbroken, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    assert run("compare small.yaml --out out --methods er --cluster local --resources timeout_min=5") == 0
    pd.testing.assert_frame_equal(results("out"), unbroken[unbroken["method"] == "er"])
