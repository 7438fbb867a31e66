import pytest
import torch
from five_strategies import SETTINGS, build
from torch import nn

from avalanche_nice import sleep_once
from avalanche_nice.training import devices
from avalanche_nice.training.devices import check_device, choose_devices


@pytest.fixture
def gpu_that_is_only_counted(monkeypatch):
    """As with a driver that is too old. The process that tries it is shown no GPU."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    devices._gpu_problems.cache_clear()
    yield
    devices._gpu_problems.cache_clear()


def test_a_gpu_that_runs_no_kernel_is_not_chosen(gpu_that_is_only_counted):
    with pytest.warns(UserWarning, match="cuda:0 is not used: "):
        assert choose_devices("auto") == ["cpu"]
    for name in ("cuda", "cuda:0"):
        with pytest.raises(ValueError, match=f"no device {name} that works: PyTorch .* sees 0 GPU"):
            choose_devices(name)


@pytest.mark.filterwarnings("ignore:cuda.1 is not used")
def test_only_the_working_gpus_are_handed_out(monkeypatch):
    monkeypatch.setattr(devices, "_gpu_problems", lambda: {0: None, 1: "no kernel image", 2: None})
    assert choose_devices("auto") == choose_devices("cuda") == ["cuda:0", "cuda:2"]
    assert choose_devices("cuda:2") == ["cuda:2"]
    assert choose_devices("cpu") == ["cpu"]
    with pytest.raises(ValueError, match="no device cuda:1 that works: no kernel image"):
        choose_devices("cuda:1")
    with pytest.raises(ValueError, match="no device cuda:3"):
        choose_devices("cuda:3")


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize(
    ("device", "cause"),
    [("mps", "mps is not supported"), ("cuda:99", r"sees \d+ GPU"), ("gpu", "Unknown device 'gpu'")],
)
def test_a_strategy_refuses_a_device_at_once(name, device, cause):
    with pytest.raises(ValueError, match=cause):
        build(name, device=device)


def test_a_device_that_cannot_compute_is_refused():
    assert check_device("cpu") == torch.device("cpu")
    with pytest.raises(ValueError, match="no device meta that works"):
        sleep_once(nn.Linear(3, 2, device="meta"), torch.ones(4, 3))
