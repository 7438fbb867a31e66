import subprocess
import sys

import onnxruntime
import pytest
import torch
from architectures import IMAGE, ZOO, cnn, mlp
from avalanche.models import IncrementalClassifier
from helpers import accuracy, blob_benchmark, logits_of, nice_for, same_weights, tensors_of
from torch import nn

from avalanche_nice import load_checkpoint, save_checkpoint


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 12, 3), nn.BatchNorm2d(12), nn.ReLU())
        self.block = nn.Sequential(nn.Conv2d(12, 12, 3, padding=1, groups=12), nn.Conv2d(12, 12, 1))
        self.extra = nn.Conv2d(12, 8, 1)
        self.head = nn.Linear(20 * 4, 6)

    def forward(self, x):
        h = self.stem(x)
        h = (h + self.block(h)).relu()
        return self.head(nn.functional.max_pool2d(torch.cat([h, self.extra(h).relu()], 1), 3).flatten(1))


GROWTHS = {
    "width": lambda strategy: strategy.widen({"stem.0": 5, "extra": 3}),
    "depth": lambda strategy: strategy.deepen(16),
    "outputs": lambda strategy: strategy.grow_outputs(9),
    "all": lambda s: (s.deepen(8), s.widen({"head.hidden": 4, "extra": 2}), s.deepen(8), s.grow_outputs(7)),
}


@pytest.mark.parametrize("kind", GROWTHS)
def test_growth_keeps_old_logits_and_survives_a_checkpoint(kind, tmp_path):
    benchmark, strategy = blob_benchmark(shape=IMAGE), nice_for(Residual(), activation_fraction=0.7)
    x = tensors_of(*benchmark.test_stream)[0]
    strategy.train(benchmark.train_stream[:2])
    before, answers, size = logits_of(strategy.model, x)[:, :4], strategy.predict(x), strategy.summary()

    GROWTHS[kind](strategy)
    grown = logits_of(strategy.model, x)[:, :4]
    assert sum(layer.width for layer in strategy.summary().layers) > sum(layer.width for layer in size.layers)
    torch.testing.assert_close(grown, before, atol=1e-5, rtol=0)
    assert torch.equal(strategy.predict(x), answers)

    save_checkpoint(strategy, tmp_path / "grown.pt")
    strategy.train(benchmark.train_stream[2])
    assert torch.equal(logits_of(strategy.model, x)[:, :4], grown)
    assert accuracy(strategy, benchmark.test_stream) > 0.9

    resumed = nice_for(Residual(), activation_fraction=0.7)
    load_checkpoint(resumed, tmp_path / "grown.pt")
    resumed.train(benchmark.train_stream[2])
    assert same_weights(resumed.model, strategy.model)


def test_an_open_ended_stream_widens_layers_up_to_the_cap_and_adds_outputs():
    benchmark = blob_benchmark([(label, label + 1) for label in range(0, 20, 2)])
    strategy = nice_for(mlp(outputs=2), max_growth=1.5, activation_fraction=0.99)
    for experience in benchmark.train_stream:
        strategy.train(experience)
        assert all(map(torch.isfinite, map(torch.tensor, strategy.eval(benchmark.test_stream).values())))
    *hidden, outputs = (layer.width for layer in strategy.summary().layers)
    assert (max(hidden), outputs) == (72, 20) and min(hidden) > 48
    assert accuracy(strategy, benchmark.test_stream) > 0.9


def test_dead_spare_neurons_do_not_count_as_room():
    model = nn.Sequential(nn.Linear(12, 40), nn.ReLU(), nn.Linear(40, 6))
    model[0].bias.data[4:] = -1000
    strategy = nice_for(model, max_growth=2)
    strategy.train(blob_benchmark().train_stream[0])
    # A quarter of 40 must be usable, and at most 4 were.
    assert 46 <= strategy.summary().layers[0].width <= 50


def test_running_out_of_neurons_is_reported_with_the_remedy():
    strategy = nice_for(mlp(), last_episode=1)
    with pytest.warns(UserWarning, match=r"no spare neurons left in 0, 3.*max_growth"):
        strategy.train(blob_benchmark().train_stream[:2])


@pytest.mark.parametrize("name", ["functional", "shuffled"])
def test_a_model_that_cannot_grow_is_told_before_it_trains(name):
    strategy = nice_for(ZOO[name][0](), max_growth=2)
    with pytest.raises(ValueError, match="cannot grow"):
        strategy.train(blob_benchmark(shape=IMAGE).train_stream[0])
    assert strategy.clock.train_iterations == 0


def test_an_incremental_classifier_works_as_the_head(tmp_path):
    def build():
        return nice_for(nn.Sequential(nn.Linear(12, 64), nn.ReLU(), IncrementalClassifier(64)), eval_every=2)

    benchmark, strategy = blob_benchmark(), build()
    x = tensors_of(*benchmark.test_stream)[0]
    strategy.train(benchmark.train_stream[0], eval_streams=[benchmark.test_stream])
    before = logits_of(strategy.model, x)
    strategy.train(benchmark.train_stream[1])
    save_checkpoint(strategy, tmp_path / "nice.pt")
    resumed = build()
    load_checkpoint(resumed, tmp_path / "nice.pt")
    resumed.train(benchmark.train_stream[2])
    torch.testing.assert_close(logits_of(resumed.model, x)[:, :2], before, atol=1e-5, rtol=0)
    assert accuracy(resumed, benchmark.test_stream) > 0.9


def test_an_adopted_classifier_keeps_its_logits_and_learns_new_classes():
    benchmark, model = blob_benchmark(((0, 1, 2), (3, 4), (5,)), shape=IMAGE), cnn(outputs=3)
    x, y = tensors_of(benchmark.train_stream[0])
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(15):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    deployed = logits_of(model, x)

    strategy = nice_for(model, torch.optim.SGD(model.parameters(), lr=0.003, momentum=0.9))
    strategy.adopt(benchmark.train_stream[0])
    assert torch.equal(logits_of(model, x), deployed)
    strategy.train(benchmark.train_stream[1:])
    torch.testing.assert_close(logits_of(model, x)[:, :3], deployed, atol=1e-5, rtol=1e-6)
    assert strategy.summary().layers[0].by_episode[0] == 16 < strategy.summary().layers[0].mature
    assert accuracy(strategy, benchmark.test_stream) > 0.9


@pytest.fixture(scope="module")
def trained():
    torch.manual_seed(0)
    benchmark, strategy = blob_benchmark(shape=IMAGE, noise=2.0), nice_for(cnn(), activation_fraction=0.5)
    strategy.train(benchmark.train_stream)
    return strategy, tensors_of(*benchmark.test_stream)[0]


def test_the_export_has_no_spare_neurons_and_runs_without_this_package(trained, tmp_path):
    strategy, x = trained
    module = strategy.export()
    assert all(layer.spare for layer in strategy.summary().layers[:-1])
    assert [len(weight) for weight in module.parameters() if weight.ndim == 4] == [
        layer.mature for layer in strategy.summary().layers[:2]
    ]
    torch.testing.assert_close(module(x[:1]).exp(), strategy.predict_proba(x[:1]), atol=1e-4, rtol=0)

    torch.export.save(torch.export.export(module, (x,)), tmp_path / "model.pt2")
    torch.save((x, strategy.predict(x)), tmp_path / "expected.pt")
    script = (
        "import sys, torch; sys.modules.update(avalanche=None, avalanche_nice=None);"
        "x, labels = torch.load('expected.pt');"
        "assert torch.equal(torch.export.load('model.pt2').module()(x).argmax(1), labels)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_onnxruntime_gives_the_labels_of_predict(trained, tmp_path):
    strategy, x = trained
    path = tmp_path / "model.onnx"
    torch.onnx.export(strategy.export(), (x[:3],), path, dynamic_shapes=({0: "batch"},), verbose=False)
    (scores,) = onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})
    assert scores.argmax(1).tolist() == strategy.predict(x).tolist()
