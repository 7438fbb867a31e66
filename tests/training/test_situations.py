"""What users bring, for every method, ours and Avalanche's: each episode and each class is checked."""

import copy
import math
from dataclasses import dataclass, field

import pytest
import torch
from avalanche.benchmarks import (
    benchmark_with_validation_stream,
    class_incremental_benchmark,
    nc_benchmark,
    new_instances_benchmark,
    ni_benchmark,
    task_incremental_benchmark,
)
from avalanche.benchmarks.scenarios.deprecated.generators import dataset_benchmark, tensors_benchmark
from avalanche.benchmarks.utils import as_classification_dataset
from avalanche.core import SupervisedPlugin
from avalanche.evaluation.metrics import accuracy_metrics, loss_metrics
from avalanche.training.plugins import EvaluationPlugin
from five_strategies import EVERY_METHOD, build
from helpers import benchmark_of, blob_benchmark, blobs, dataset_of, from_datasets, same_weights
from torch import nn

pytestmark = pytest.mark.parametrize("name", EVERY_METHOD)

PER_CLASS = 24
EPISODES = ((0, 1), (2, 3), (4, 5))
REFUSE_RETURNING_CLASSES = ("XDER", "ICaRL")
# These are checked on each episode just after learning it. A-GEM only keeps a step from raising the old loss,
# which does little to tell episodes apart.
FORGET_BY_DESIGN = ("Naive", "AGEM")
SCHEDULES = {"GDumb": {"train_epochs": 16}}
# Under replay, old classes dip in an episode's first steps and then recover. A short last episode, with two
# or three steps an epoch, would end in that dip.
PAST_THE_DIP = {"train_epochs": 16}


class Answers(SupervisedPlugin):
    """Collects the labels and the answers of an evaluation."""

    def before_eval(self, strategy, **kwargs):
        self.pairs = []

    def after_eval_iteration(self, strategy, **kwargs):
        assert strategy.mb_output.isfinite().all()
        self.pairs += zip(strategy.mb_y.tolist(), strategy.mb_output.argmax(1).tolist(), strict=True)


def recalls(strategy, experiences):
    """For each class of these experiences, the share of its samples that is answered rightly."""
    strategy.plugins.append(answers := Answers())
    strategy.eval(experiences)
    strategy.plugins.remove(answers)
    hits = {}
    for label, answer in answers.pairs:
        hits.setdefault(label, []).append(label == answer)
    return {label: sum(each) / len(each) for label, each in hits.items()}


def assert_learns(name, strategy, benchmark, **train_options):
    """After each episode, every class so far is answered rightly more often than not."""
    for count, experience in enumerate(benchmark.train_stream, 1):
        strategy.train(experience, **train_options)
        *earlier, newest = (recalls(strategy, test) for test in list(benchmark.test_stream)[:count])
        assert min(newest.values()) > 0.5, f"episode {count}: {newest}"
        for found in () if name in FORGET_BY_DESIGN else earlier:
            assert min(found.values()) > 0.5, f"after episode {count}: {found}"


def small(episodes=EPISODES, **options):
    return blob_benchmark(episodes, per_class=PER_CLASS, **options)


def train_and_test(labels=range(6)):
    return {
        "train": as_classification_dataset(dataset_of(*blobs(labels, per_class=PER_CLASS))),
        "test": as_classification_dataset(dataset_of(*blobs(labels, per_class=10, seed=1))),
    }


def episode_tensors(**options):
    return [blobs(classes, **{"per_class": PER_CLASS, **options}) for classes in EPISODES]


def plain_pairs(**options):
    return from_datasets(*(list(zip(x, y.tolist(), strict=True)) for x, y in episode_tensors()), **options)


def class_incremental():
    return class_incremental_benchmark(train_and_test(), class_order=range(6), num_experiences=3)


def converted(inputs=lambda x: x, labels=lambda y: y):
    x, y = blobs(range(4), per_class=PER_CLASS)
    data = dataset_of(inputs(x), labels(y))
    data.targets = y.tolist()
    return benchmark_of(data, data, EPISODES[:2])


def with_a_tiny_class():
    x, y = blobs(range(4), per_class=PER_CLASS)
    rows = slice(3 * PER_CLASS + 3)
    return benchmark_of(dataset_of(x[rows], y[rows]), dataset_of(*blobs(range(4), seed=1)), EPISODES[:2])


def collate_records(records):
    """Each item is a dictionary, and only this function knows how it becomes a batch."""
    x = torch.tensor([record["values"] for record in records])
    return x, torch.tensor([record["label"] for record in records])


def with_own_collate():
    episodes = [
        [{"values": values, "label": label} for values, label in zip(x.tolist(), y.tolist(), strict=True)]
        for x, y in episode_tensors()
    ]
    return from_datasets(*episodes, collate_fn=collate_records)


def pad_to_longest(items):
    x = nn.utils.rnn.pad_sequence([item[0] for item in items], batch_first=True)
    return x, torch.tensor([item[1] for item in items])


def padded_sequences():
    """Batches differ in length. Every step of a sequence repeats its sample."""
    episodes = [
        [
            (row.repeat(1 + index % 3 + (index == 5) + int(y[0]), 1), int(y[index]))
            for index, row in enumerate(x)
        ]
        for x, y in episode_tensors()
    ]
    return from_datasets(*episodes, collate_fn=pad_to_longest)


class FirstStep(nn.Module):
    def forward(self, x):
        return x[:, 0]


def mlp(*front, n_inputs=12):
    return nn.Sequential(*front, nn.Linear(n_inputs, 32), nn.ReLU(), nn.Linear(32, 6))


def tokens():
    labels = torch.arange(6).repeat(PER_CLASS)
    data = dataset_of(labels.view(-1, 1), labels)
    return benchmark_of(data, data, EPISODES)


@dataclass
class Situation:
    benchmark: object = small
    model: object = None
    settings: dict = field(default_factory=dict)
    train_options: dict = field(default_factory=dict)


def optimizer(kind, lr, **options):
    return Situation(settings={"optimizer": lambda weights: kind(weights, lr, **options)})


SITUATIONS = {
    "nc_benchmark": Situation(),
    "class_incremental_benchmark": Situation(class_incremental),
    "task_incremental_benchmark": Situation(lambda: task_incremental_benchmark(class_incremental())),
    "validation stream": Situation(
        lambda: benchmark_with_validation_stream(class_incremental(), 0.2, shuffle=True),
        settings=PAST_THE_DIP,
    ),
    "tensors_benchmark": Situation(
        lambda: tensors_benchmark(episode_tensors(), episode_tensors(seed=1), task_labels=[0, 1, 2])
    ),
    "dataset_benchmark": Situation(
        lambda: dataset_benchmark(*([dataset_of(*each) for each in episode_tensors(seed=s)] for s in (0, 1)))
    ),
    "pairs without targets": Situation(plain_pairs),
    "own collate function": Situation(with_own_collate),
    "sparse labels": Situation(lambda: small(((3, 7), (42, 10))), settings={"outputs": 43}),
    "unequal episodes": Situation(
        lambda: small(((0, 1, 2, 3, 4), (5, 6, 7), (8, 9))),
        settings={"outputs": 10, "mem_size": 90, **PAST_THE_DIP},
    ),
    "one class at a time": Situation(lambda: small(((0, 1), (2,), (3,))), settings=PAST_THE_DIP),
    "a class of three": Situation(with_a_tiny_class, settings={"train_mb_size": 7, "train_epochs": 16}),
    "float64 inputs": Situation(lambda: converted(inputs=torch.Tensor.double)),
    "int32 labels": Situation(lambda: converted(labels=torch.Tensor.int)),
    "inputs of rank 2": Situation(lambda: small(shape=(3, 4))),
    "inputs of rank 4": Situation(lambda: small(shape=(1, 2, 2, 3))),
    "tokens": Situation(tokens, lambda: mlp(nn.Embedding(6, 12).requires_grad_(False), nn.Flatten())),
    "augmented": Situation(lambda: small(train_transform=lambda x: x + 0.1 * torch.randn_like(x))),
    "float64 model": Situation(model=lambda: mlp().double()),
    "lazy model": Situation(model=lambda: nn.Sequential(nn.LazyLinear(32), nn.ReLU(), nn.Linear(32, 6))),
    "batch norm and a last batch of one": Situation(
        model=lambda: mlp(nn.BatchNorm1d(12)),
        settings={"train_mb_size": 2 * PER_CLASS - 1, "train_epochs": 24},
    ),
    "adam": optimizer(torch.optim.Adam, 0.01, weight_decay=1e-3),
    "adagrad": optimizer(torch.optim.Adagrad, 0.1),
    "adafactor": optimizer(torch.optim.Adafactor, 0.1),
    "episode smaller than a batch": Situation(
        settings={"train_mb_size": 500, "train_epochs": 24}, train_options={"drop_last": True}
    ),
    "batch of one": Situation(
        settings={"train_mb_size": 1, "train_epochs": 2, "optimizer": lambda w: torch.optim.SGD(w, 0.05)}
    ),
    "loader options": Situation(
        train_options={"num_workers": 1, "shuffle": True, "pin_memory": False, "drop_last": True}
    ),
    "own criterion": Situation(settings={"criterion": nn.CrossEntropyLoss(label_smoothing=0.1)}),
}


def build_for(name, situation):
    settings = {"train_epochs": 8, **SCHEDULES.get(name, {}), **situation.settings}
    if "mem_size" not in EVERY_METHOD[name]:
        settings.pop("mem_size", None)
    return build(name, model=situation.model and situation.model(), **settings)


@pytest.mark.parametrize("case", SITUATIONS)
def test_every_class_is_learned_and_kept(name, case):
    situation = SITUATIONS[case]
    if (name, case) == ("ICaRL", "own criterion"):
        # Its loss is the method.
        with pytest.raises(TypeError, match="criterion"):
            build_for(name, situation)
        return
    assert_learns(name, build_for(name, situation), situation.benchmark(), **situation.train_options)


def growing_sequences():
    episodes = [(x[:, None].expand(-1, 1 + index, -1), y) for index, (x, y) in enumerate(episode_tensors())]
    return from_datasets(*(dataset_of(*each) for each in episodes))


@pytest.mark.parametrize("make", [padded_sequences, growing_sequences])
def test_inputs_of_several_lengths_are_learned_or_refused_for_their_shape(name, make):
    strategy = build_for(name, Situation(model=lambda: mlp(FirstStep())))
    # These read their memory through the dataset's collate function, so it is enough if that pads.
    is_padded = name in ("GDumb", "AGEM", "ICaRL") and make is padded_sequences
    if "mem_size" in EVERY_METHOD[name] and not is_padded:
        with pytest.raises(ValueError, match="Pad or resize all inputs to one shape"):
            strategy.train(make().train_stream)
    else:
        assert_learns(name, strategy, make())


RETURNING = {
    "one class returns": lambda: from_datasets(*(dataset_of(*blobs(each)) for each in ((0, 1), (1, 2)))),
    "ni_benchmark": lambda: ni_benchmark(*train_and_test((0, 1)).values(), 2, seed=0),
    "new_instances_benchmark": lambda: new_instances_benchmark(*train_and_test((0, 1)).values(), 2, seed=0),
}


@pytest.mark.parametrize("case", RETURNING)
def test_a_returning_class_is_learned_or_named_with_both_experiences(name, case):
    strategy, benchmark = build_for(name, Situation()), RETURNING[case]()
    if name in REFUSE_RETURNING_CLASSES:
        with pytest.raises(ValueError, match=r"Class \d of experience 1 .* experience 0"):
            strategy.train(benchmark.train_stream)
        assert min(recalls(strategy, next(iter(benchmark.test_stream))).values()) >= 0.8
    else:
        assert_learns(name, strategy, benchmark)


def restarting_labels():
    data = dataset_of(*blobs(range(4)))
    return nc_benchmark(data, data, 2, task_labels=True, class_ids_from_zero_in_each_exp=True)


REFUSED = {
    "label beyond the head": (
        lambda: blob_benchmark(((0, 9),)),
        "Label 9 does not fit the model's 6 outputs",
    ),
    "restarting labels": (restarting_labels, "different classes the same label.*nc_benchmark"),
    "bytes": (lambda: converted(inputs=torch.Tensor.byte), "torch.uint8"),
    "NaN": (lambda: converted(inputs=lambda x: x / (x > -2)), "holds a NaN or an infinity"),
    "another width": (lambda: blob_benchmark(shape=(5,)), r"shape \(5,\)"),
    "text labels": (lambda: from_datasets([(torch.zeros(12), "cat")] * 4), "Map text labels"),
    "fractional labels": (lambda: from_datasets([(torch.zeros(12), 0.5)] * 4), "0.5 is not an integer"),
    "ragged inputs": (lambda: from_datasets([(torch.zeros(n), 0) for n in (11, 12)]), "one shape"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_bad_data_is_refused_with_its_cause_and_leaves_no_trace(name, case):
    make, message = REFUSED[case]
    strategy, unrefused, good = build(name), build(name), small().train_stream
    for each in (strategy, unrefused):
        torch.manual_seed(1)
        each.train(good[2])
    with pytest.raises(ValueError, match=message):
        strategy.train(make().train_stream[0])
    assert same_weights(strategy.model, unrefused.model)
    for each in (strategy, unrefused):
        torch.manual_seed(1)
        each.train(good[0])
    assert same_weights(strategy.model, unrefused.model)
    assert strategy.memory_bytes == unrefused.memory_bytes


def test_data_parallel_and_mixed_precision_are_refused(name):
    with pytest.raises(ValueError, match="DataParallel is not supported"):
        build(name, model=nn.DataParallel(mlp()))
    with torch.autocast("cpu"), pytest.raises(ValueError, match="mixed precision"):
        build(name).train(blob_benchmark().train_stream[0])


def test_evaluating_at_any_time_is_finite_and_changes_nothing(name):
    benchmark, models = blob_benchmark(per_class=8), []
    for eval_every in (1, -1):
        evaluator = EvaluationPlugin(accuracy_metrics(stream=True), loss_metrics(stream=True))
        strategy = build(
            name, evaluator=evaluator, eval_every=eval_every, train_epochs=2, plugins=[Answers()]
        )
        for experience in benchmark.train_stream:
            results = strategy.train(experience, eval_streams=[benchmark.test_stream])
            assert len(results) >= 2 * eval_every and all(map(math.isfinite, results.values()))
        models.append(strategy.model)
    assert same_weights(*models)


def test_a_test_label_beyond_the_head_is_named(name):
    strategy = build(name)
    strategy.train(small().train_stream[0])
    with pytest.raises(ValueError, match="Label 9 does not fit"):
        strategy.eval(small(((0, 9),)).test_stream)


def test_a_frozen_backbone_runs_in_eval_mode_and_stays_as_it_is(name):
    backbone = nn.Sequential(nn.Linear(12, 12), nn.BatchNorm1d(12), nn.Dropout(0.5)).requires_grad_(False)
    model, modes = mlp(backbone, nn.BatchNorm1d(12, affine=False)), []
    before = copy.deepcopy(model[:2])
    # Copies of the model, such as a teacher, keep this hook.
    backbone[2].register_forward_pre_hook(lambda module, _: modes.append(module.training))
    strategy = build(name, model=model, eval_every=2)
    strategy.train(small().train_stream[:2])
    assert modes and not any(modes)
    assert same_weights(model[:2], before)


def test_a_compiled_model_trains_or_is_refused_as_compiled(name):
    model = mlp()
    model.compile(backend="eager")
    strategy = build_for(name, Situation(model=lambda: model))
    if name in ("NICE", "Sleep", "TAMiL", "ICaRL"):
        with pytest.raises(ValueError, match="The model is compiled"):
            strategy.train(small().train_stream[0])
    else:
        assert_learns(name, strategy, small(EPISODES[:1]))


def test_labels_that_change_between_evaluations_are_seen(name):
    x, y = blobs((0, 1))
    pairs = list(zip(x, y.tolist(), strict=True))
    strategy, benchmark = build_for(name, Situation()), from_datasets(pairs)
    experience = benchmark.test_stream[0]
    strategy.train(benchmark.train_stream)
    assert recalls(strategy, experience) == {0: 1, 1: 1}
    pairs[3] = (x[3], 1)
    assert recalls(strategy, experience) == {0: 1, 1: 40 / 41}


def test_a_transform_that_changes_within_an_episode_is_refused_unless_nothing_is_cached(name):
    scale = [1.0]

    class Curriculum(SupervisedPlugin):
        def after_training_epoch(self, strategy, **kwargs):
            scale[0] *= 1.01

    stream = small(train_transform=lambda x: x * scale[0]).train_stream
    with pytest.raises(ValueError, match="changed during the episode"):
        build(name, plugins=[Curriculum()]).train(stream[0])
    strategy = build(name, plugins=[Curriculum()])
    strategy.cache_bytes = 0
    strategy.train(stream[0])
    assert strategy.clock.train_exp_counter == 1
