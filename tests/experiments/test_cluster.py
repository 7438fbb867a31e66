"""Job arrays, through the real submitit."""

import os
import subprocess

import pytest
import submitit

from avalanche_nice.experiments.running.cluster import on_cluster


@pytest.mark.parametrize("given", ["2,3", "MIG-4b2a", "", None])
def test_local_jobs_see_the_gpus_that_the_command_was_given(tmp_path, monkeypatch, given):
    if given is None:
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    else:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", given)
    monkeypatch.chdir(tmp_path)
    command = ["sh", "-c", 'printf %s "${CUDA_VISIBLE_DEVICES-None}" > seen']
    outcomes = on_cluster(subprocess.call, [command], [()], "local", tmp_path / "logs", {"gpus_per_node": 1})
    assert [*outcomes] == [(command, None)]
    assert (tmp_path / "seen").read_text() == str(given)


def test_a_suspended_or_booting_slurm_job_has_not_ended(tmp_path, monkeypatch):
    programs = {
        "srun": "",
        "scancel": "",
        "sbatch": "echo Submitted batch job 7",
        "sacct": "echo 'JobID|State|NodeList'\n"
        "if [ -e asked ]; then echo '7_0|CANCELLED by 1|n'; echo '7_1|OUT_OF_MEMORY|n'\n"
        "else touch asked; echo '7_0|SUSPENDED|n'; echo '7_1|CONFIGURING|n'; fi",
    }
    for name, text in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(submitit.Job, "_results_timeout_s", 0)
    monkeypatch.chdir(tmp_path)
    errors = dict(on_cluster(print, "ab", [(), ()], "slurm", tmp_path / "logs", {}))
    assert "state: CANCELLED" in str(errors["a"]) and "state: OUT_OF_MEMORY" in str(errors["b"])
