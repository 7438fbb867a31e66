import io
import zipfile

import pytest
import torch
from architectures import ZOO, mlp
from helpers import accuracy, blob_benchmark, nice_for, tensors_of
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC
from torch import nn

from avalanche_nice import load_checkpoint, save_checkpoint
from avalanche_nice.nice.detectors import DETECTORS, GaussianDetector, make_detector
from avalanche_nice.nice.network import count_neurons

QUICK = {"forest": {"n_estimators": 10}, "mlp": {"max_iter": 60}}
# In the paper too, these two are near chance.
WEAK = ("average-hamming", "random")


def nice_with(name, model=None, **options):
    torch.manual_seed(0)
    return nice_for(model or mlp(), detector=name, detector_options=QUICK.get(name), **options)


def trained(name, architecture="mlp", **options):
    build, shape = ZOO[architecture]
    benchmark, strategy = blob_benchmark(shape=shape), nice_with(name, build(), **options)
    strategy.train(benchmark.train_stream)
    return strategy, benchmark, tensors_of(*benchmark.test_stream)[0]


@pytest.mark.parametrize("name", DETECTORS)
def test_resumed_run_predicts_exactly_as_an_unbroken_one(name, tmp_path):
    benchmark, unbroken = blob_benchmark(), nice_with(name)
    unbroken.train(benchmark.train_stream[:2])
    save_checkpoint(unbroken, tmp_path / "nice.pt")
    unbroken.train(benchmark.train_stream[2])
    resumed = nice_with(name)
    load_checkpoint(resumed, tmp_path / "nice.pt")
    resumed.train(benchmark.train_stream[2])
    x, _ = tensors_of(*benchmark.test_stream)
    assert torch.equal(resumed.predict_proba(x), unbroken.predict_proba(x))
    assert accuracy(resumed, benchmark.test_stream) > 0.8 or name in WEAK


@pytest.mark.parametrize("architecture", ZOO)
def test_default_detector_finds_the_episode_within_budget(architecture):
    strategy, _, x = trained("gaussian", architecture)
    assert (strategy.predict_episode(x) == torch.arange(3).repeat_interleave(20)).float().mean() > 0.95
    assert 0 < strategy.memory_bytes <= 6 * 50 * count_neurons(strategy.model, x[:2]) / 8


@pytest.mark.parametrize("name", ["gaussian", "logistic"])
def test_memory_bytes_is_the_size_of_the_serialised_arrays(name):
    strategy, _, _ = trained(name, "cnn")
    file = io.BytesIO()
    torch.save(strategy.context.detector.state_dict(), file)
    members = zipfile.ZipFile(file).infolist()
    arrays = [member.file_size for member in members if "/data/" in member.filename]
    assert strategy.memory_bytes == sum(arrays)
    # The rest is names and shapes, with no room for an array in disguise.
    (description,) = [member.file_size for member in members if member.filename.endswith("data.pkl")]
    assert description < 120 * len(arrays) + 300


@pytest.mark.parametrize("name", ["gaussian", "logistic", "nearest-hamming"])
def test_detector_survives_growth(name):
    benchmark, strategy = blob_benchmark(), nice_with(name)
    strategy.train(benchmark.train_stream[:2])
    x, _ = tensors_of(*benchmark.test_stream[:2])
    before = strategy.predict_proba(x)
    strategy.widen({"0": 9})
    strategy.deepen(16)
    assert torch.allclose(strategy.predict_proba(x), before, atol=1e-4)
    strategy.train(benchmark.train_stream[2])
    assert (strategy.predict_episode(tensors_of(benchmark.test_stream[2])[0]) == 2).float().mean() > 0.8


@pytest.mark.parametrize(
    ("name", "architecture"), [("gaussian", "cnn"), ("gaussian", "signal"), ("logistic", "mlp")]
)
def test_exported_detector_agrees_under_onnx(name, architecture):
    runtime = pytest.importorskip("onnxruntime")
    strategy, _, x = trained(name, architecture)
    program = torch.onnx.export(strategy.export(), (x[:5],), dynamic_shapes=({0: "batch"},), verbose=False)
    session = runtime.InferenceSession(program.model_proto.SerializeToString())
    (found,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    assert torch.allclose(torch.from_numpy(found).exp(), strategy.predict_proba(x), atol=1e-3)


@pytest.mark.parametrize("name", ["forest", "nearest-hamming", "random"])
def test_other_detectors_refuse_export(name):
    with pytest.raises(ValueError, match='cannot be exported; train with detector="gaussian"'):
        trained(name)[0].export()


def test_any_classifier_can_be_a_link():
    classifier, benchmark = make_pipeline(StandardScaler(), LinearSVC()), blob_benchmark()
    strategy = nice_for(mlp(), detector=classifier)
    strategy.train(benchmark.train_stream)
    assert accuracy(strategy, benchmark.test_stream) > 0.8
    assert not hasattr(classifier[-1], "coef_")


def test_strategies_do_not_share_a_detector_object():
    detector = GaussianDetector()
    first, second = (nice_for(mlp(), detector=detector) for _ in range(2))
    first.train(blob_benchmark().train_stream[0])
    assert first.context.detector.records.classes
    assert not second.context.detector.records.classes and not detector.records.classes


@pytest.mark.parametrize(
    ("detector", "options", "message"),
    [
        ("gauss", None, "use one of gaussian, logistic"),
        (LinearRegression(), None, "a scikit-learn classifier object"),
        ("gaussian", {"C": 0.4}, "unexpected keyword argument 'C'"),
        ("gaussian", {"sharing": 2}, r"use a value in \[0, 1\]"),
        ("logistic", {"C": -1}, "'C' parameter"),
        (LinearSVC(), {"C": 1}, "set them on the object"),
    ],
)
def test_bad_detector_is_refused_at_once(detector, options, message):
    with pytest.raises(ValueError, match=message):
        make_detector(detector, options)


@pytest.mark.parametrize(
    ("saved", "other"),
    [
        ({"detector": "logistic"}, {"detector": "forest"}),
        ({"detector": "logistic"}, {"detector": "logistic", "detector_options": {"C": 9}}),
        ({}, {"detector_options": {"sharing": 0.1}}),
    ],
)
def test_a_checkpoint_is_refused_by_a_detector_that_would_answer_otherwise(saved, other, tmp_path):
    strategy = nice_for(mlp(), **saved)
    strategy.train(blob_benchmark().train_stream[:2])
    save_checkpoint(strategy, tmp_path / "nice.pt")
    with pytest.raises(ValueError, match="pass the detector and detector_options that it was trained with"):
        load_checkpoint(nice_for(mlp(), **other), tmp_path / "nice.pt")


def test_a_changed_sharing_takes_effect_at_once():
    benchmark = blob_benchmark(noise=2)
    changed, x = nice_for(mlp()), tensors_of(*benchmark.test_stream)[0]
    changed.train(benchmark.train_stream)
    before = changed.predict_proba(x)
    changed.context.detector.sharing = 0
    assert (changed.predict_proba(x) - before).abs().max() > 0.01
    changed.context.detector.sharing = None
    assert torch.equal(changed.predict_proba(x), before)


def test_double_precision_model_is_scored():
    benchmark, strategy = blob_benchmark(), nice_with("gaussian", mlp().double())
    strategy.train(benchmark.train_stream)
    assert accuracy(strategy, benchmark.test_stream) > 0.95


def test_float64_as_the_default_type_is_scored():
    torch.set_default_dtype(torch.float64)
    try:
        benchmark, strategy = blob_benchmark(), nice_with("gaussian")
        strategy.train(benchmark.train_stream)
        assert accuracy(strategy, benchmark.test_stream) > 0.95
    finally:
        torch.set_default_dtype(torch.float32)


def test_model_without_hidden_layers_is_detected_by_its_inputs():
    benchmark, strategy = blob_benchmark(), nice_with("gaussian", nn.Sequential(nn.Linear(12, 6)))
    strategy.train(benchmark.train_stream)
    assert accuracy(strategy, benchmark.test_stream) > 0.95


@pytest.mark.gpu
@pytest.mark.parametrize("name", DETECTORS)
def test_detector_runs_on_a_gpu(name):
    strategy, benchmark, x = trained(name, device="cuda")
    assert strategy.predict_proba(x).isfinite().all()
    assert (
        strategy.predict(x).cpu() == tensors_of(*benchmark.test_stream)[1]
    ).float().mean() > 0.8 or name in WEAK
