"""Models with a front that cannot be split into neurons."""

import copy

import peft
import pytest
import timm
import torch
import transformers
from avalanche.core import SupervisedPlugin
from avalanche.models import make_icarl_net
from avalanche.training import Naive
from five_strategies import SETTINGS, build
from helpers import (
    accuracy,
    blob_benchmark,
    blobs,
    from_datasets,
    nice_for,
    same_weights,
    tensors_of,
    train_checking_old_logits,
)
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset, default_collate

from avalanche_nice import AgingPlugin, ContextPlugin, load_checkpoint, save_checkpoint
from avalanche_nice.nice.context import Context
from avalanche_nice.nice.learner import Learner
from avalanche_nice.training.samples import Samples

EPISODES = ((0, 1), (2, 3), (4, 5))
TINY = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}


class Rows(torch.utils.data.Dataset):
    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.y)

    def __getitem__(self, row):
        is_dict = isinstance(self.x, dict)
        return {name: each[row] for name, each in self.x.items()} if is_dict else self.x[row], self.y[row]


def images(labels, count, seed):
    return blobs(labels, (3, 8, 8), count, seed=seed)


def tokens(labels, count, seed):
    """Each class has three words of its own, in random order."""
    y = torch.tensor(list(labels)).repeat_interleave(count)
    return 2 + 3 * y[:, None] + torch.randint(
        3, (len(y), 10), generator=torch.Generator().manual_seed(seed)
    ), y


def texts(labels, count, seed):
    """The masked end of each text holds the words of another class."""
    words, y = tokens(labels, count, seed)
    mask = torch.arange(10) < 7 + torch.arange(len(y))[:, None] % 3
    return {"input_ids": torch.where(mask, words, 21 - words), "attention_mask": mask.long()}, y


def stream_of(make, count=24):
    return from_datasets(*(Rows(*make(labels, count, 0)) for labels in EPISODES)).train_stream


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.lstm = nn.Embedding(20, 16), nn.LSTM(16, 32, batch_first=True)
        self.hidden, self.head = nn.Linear(32, 32), nn.Linear(32, 6)

    def forward(self, x):
        return self.head(F.relu(self.hidden(self.lstm(self.words(x))[0].mean(1))))


class Stateful(nn.Module):
    """Its own forward cannot be traced, and learns a mean in train mode."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(()))
        self.first, self.norm = nn.Linear(192, 32), nn.BatchNorm1d(32)
        self.hidden, self.head = nn.Linear(32, 32), nn.Linear(32, 6)

    def forward(self, x):
        if self.training:
            self.mean += 0.1 * (x.mean().item() - self.mean)
        x = self.norm(self.first((x - self.mean).view(x.shape[0], -1)))
        return self.head(self.hidden(x * 2).tanh())


def timm_vit():
    return timm.models.VisionTransformer(
        8, 4, num_classes=6, embed_dim=32, depth=2, num_heads=2, drop_path_rate=0.1
    )


def hf_vit():
    config = transformers.ViTConfig(image_size=8, patch_size=4, num_labels=6, initializer_range=0.1, **TINY)
    return transformers.ViTForImageClassification(config)


def hf_resnet():
    config = transformers.ResNetConfig(
        embedding_size=16, hidden_sizes=[32], depths=[1], layer_type="basic", num_labels=6
    )
    return transformers.ResNetForImageClassification(config)


def bert():
    config = transformers.BertConfig(vocab_size=20, num_labels=6, initializer_range=0.1, **TINY)
    return transformers.BertForSequenceClassification(config)


def distilbert():
    sizes = {"dim": 32, "n_layers": 1, "n_heads": 2, "hidden_dim": 32}
    config = transformers.DistilBertConfig(vocab_size=20, num_labels=6, initializer_range=0.1, **sizes)
    return transformers.DistilBertForSequenceClassification(config)


def lora_bert():
    return peft.get_peft_model(bert(), peft.LoraConfig(task_type="SEQ_CLS", r=4))


# Each with its data, and the layers that must have neurons.
MODELS = {
    "timm vit": (timm_vit, images, ["head"]),
    "lstm": (Recurrent, tokens, ["hidden", "head"]),
    "stateful": (Stateful, images, ["hidden", "head"]),
    "icarl net": (
        lambda: make_icarl_net(6, n=1),
        images,
        [f"feature_extractor.3.{name}" for name in ("0.direct.0", "0.direct.3", "1.direct.0", "1.direct.3")]
        + ["classifier"],
    ),
    "hf vit": (hf_vit, images, ["classifier"]),
    "bert": (bert, texts, ["bert.pooler.dense", "classifier"]),
    "distilbert": (distilbert, texts, ["pre_classifier", "classifier"]),
    "lora": (lora_bert, texts, ["base_model.model.classifier.modules_to_save.default"]),
}


def strategy_for(model, **options):
    return nice_for(model, torch.optim.AdamW(model.parameters(), lr=3e-3, weight_decay=0.1), **options)


@torch.no_grad()
def own_logits(model, x):
    output = model.eval()(**x) if isinstance(x, dict) else model.eval()(x)
    return getattr(output, "logits", output)


def flags_of(model):
    return [weight.requires_grad for weight in model.parameters()]


@pytest.mark.parametrize("name", MODELS)
def test_a_model_learns_every_episode_keeps_old_logits_resumes_and_exports(name, tmp_path):
    make_model, make_data, layers = MODELS[name]
    model, stream, (x, y) = make_model(), stream_of(make_data), make_data(range(6), 10, 1)
    strategy, flags, initial = strategy_for(model), flags_of(model), copy.deepcopy(model.state_dict())
    strategy.train(stream[0])
    assert [layer.name for layer in strategy.learner.network.graph.weighted] == layers
    front = set(strategy.learner.network.graph.front_weights)
    moved = {each for key, each in model.named_parameters() if not torch.equal(each, initial[key])}
    assert front and front <= moved and all(weight.requires_grad for weight in moved)
    first = own_logits(model, x)[:, :2]
    save_checkpoint(strategy, tmp_path / "nice.pt")
    strategy.train(stream[1:])
    assert strategy.masked_step_reason is None
    assert torch.equal(own_logits(model, x)[:, :2], first)
    assert (strategy.predict(x) == y).float().mean() >= 0.9
    assert flags_of(model) == flags

    resumed = strategy_for(make_model())
    load_checkpoint(resumed, tmp_path / "nice.pt")
    resumed.train(stream[1:])
    assert same_weights(resumed.model, model)
    assert str(resumed.summary()) == str(strategy.summary())
    exported = strategy.export()
    assert not any("avalanche" in type(each).__module__ for each in exported.modules())
    assert not any(key.endswith(f"{layers[-1]}.weight") for key in exported.state_dict())
    torch.testing.assert_close(exported(x).exp(), strategy.predict_proba(x), atol=1e-3, rtol=0)


class Penalty(SupervisedPlugin):
    """Reaches every weight, whatever the forward pass did."""

    def before_backward(self, strategy, **kwargs):
        assert all(flags_of(strategy.model))
        strategy.loss = strategy.loss + 1e-3 * sum(
            each.square().sum() for each in strategy.model.parameters()
        )


@pytest.mark.parametrize("on_naive", [False, True])
@pytest.mark.parametrize("make_model", [Stateful, hf_vit])
def test_the_masked_step_holds_a_fixed_front(make_model, on_naive):
    model, stream, x = make_model(), stream_of(images, 10), images(range(6), 2, 1)[0]
    strategy = strategy_for(model, plugins=[Penalty()])
    if on_naive:
        plugins = [Penalty(), AgingPlugin(), ContextPlugin()]
        strategy = Naive(
            model=model,
            optimizer=strategy.optimizer,
            train_mb_size=10,
            train_epochs=2,
            plugins=plugins,
            evaluator=None,
        )
    strategy.train(stream[0])
    first = own_logits(model, x)[:, :2]
    strategy.train(stream[1])
    assert torch.equal(own_logits(model, x)[:, :2], first)
    assert all(flags_of(model))


class Functional(nn.Module):
    """It can be traced, and its own code keeps the statistics of its front."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = nn.Linear(12, 16), nn.Linear(16, 16), nn.Linear(16, 6)
        self.register_buffer("mean", torch.zeros(16))
        self.register_buffer("variance", torch.ones(16))

    def forward(self, x):
        x = self.second(self.first(x))
        return self.head(F.batch_norm(x, self.mean, self.variance, training=self.training))


class Unfreezing(SupervisedPlugin):
    def before_training_epoch(self, strategy, **kwargs):
        if strategy.clock.train_exp_counter == 1:
            strategy.model.requires_grad_(True)


@pytest.mark.parametrize("plugins", [[], [Unfreezing()]], ids=["statistics", "unfrozen in mid-episode"])
def test_the_masked_step_holds_a_front_against_the_users_code(plugins):
    model = Functional()
    model.first.requires_grad_(False)
    strategy = strategy_for(model, plugins=plugins, fast=False)
    train_checking_old_logits(strategy, blob_benchmark(EPISODES[:2], per_class=8))


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_the_learner_alone_trains_the_front_as_the_strategy_does(precision):
    model, stream = Stateful(), stream_of(images, 8)
    twin = copy.deepcopy(model)
    learner = Learner(twin, Context(), phase_epochs=2, least_samples=1, precision=precision)
    optimizer = strategy_for(twin).optimizer
    torch.manual_seed(1)
    strategy_for(model, precision=precision).train(stream)
    torch.manual_seed(1)
    for experience in stream:
        learner.learn(Samples(TensorDataset(*tensors_of(experience))), optimizer, epochs=6, batch_size=16)
    assert same_weights(twin, model)


@pytest.mark.parametrize("failing", [0, 1])
def test_an_episode_that_fails_inside_the_forward_pass_is_undone(failing):
    def fail(module, *_):
        if module.training and strategy.clock.train_exp_epochs == 3:
            raise KeyboardInterrupt

    model, stream = Stateful(), stream_of(images, 8)
    strategy = strategy_for(model, fast=False)
    for experience in stream[:failing]:
        strategy.train(experience)
    before = copy.deepcopy(model)
    with model.head.register_forward_hook(fail), pytest.raises(KeyboardInterrupt):
        strategy.train(stream[failing])
    assert same_weights(model, before) and all(flags_of(model))
    strategy.train(stream[failing])
    assert torch.equal(model.first.weight, before.first.weight) == bool(failing)


def test_a_front_that_a_record_rests_on_never_trains():
    model = Recurrent()
    strategy, before = strategy_for(model, least_samples=20), copy.deepcopy(model.lstm)
    with pytest.warns(UserWarning, match="8 samples, fewer than least_samples=20.*never will be"):
        strategy.train(stream_of(tokens, 4)[0])
    strategy.train(stream_of(tokens)[1])
    assert same_weights(model.lstm, before)
    assert strategy.summary().layers[0].mature > 0
    assert strategy.summary().front.state == "fixed as it was given"


def test_the_summary_names_each_part():
    model = Recurrent()
    model.words.requires_grad_(False)
    strategy = strategy_for(model)
    strategy.train(stream_of(tokens, 4)[0])
    # Each of an LSTM's four gates has 32 units with 16 + 32 weights and two biases.
    assert str(strategy.summary()).splitlines()[:2] == [
        "frozen by requires_grad: 320 weights",
        "front (trained in episode 1, now fixed): 6,400 weights in lstm",
    ]


def test_a_fixed_front_may_be_frozen_and_a_frozen_one_not_unfrozen():
    stream, (x, y) = stream_of(images, 8), images(range(4), 5, 1)
    for starts_frozen in (False, True):
        model = timm_vit().requires_grad_(not starts_frozen)
        strategy = strategy_for(model)
        model.head.requires_grad_(True)
        strategy.train(stream[0])
        model.requires_grad_(starts_frozen).head.requires_grad_(True)
        if starts_frozen:
            with pytest.raises(ValueError, match="unfrozen after NICE trained"):
                strategy.train(stream[1])
        else:
            strategy.train(stream[1])
            assert (strategy.predict(x) == y).float().mean() >= 0.9


def test_the_layers_behind_an_untraceable_front_can_grow(tmp_path):
    stream, (x, y) = stream_of(texts, 12), texts(range(6), 5, 1)
    strategy, fresh = (strategy_for(distilbert(), max_growth=2) for _ in range(2))
    strategy.train(stream[0])
    first = own_logits(strategy.model, x)[:, :2]
    strategy.deepen(8)
    strategy.train(stream[1:])
    assert strategy.model.pre_classifier.out_features > 32
    torch.testing.assert_close(own_logits(strategy.model, x)[:, :2], first)
    save_checkpoint(strategy, tmp_path / "nice.pt")
    load_checkpoint(fresh, tmp_path / "nice.pt")
    assert torch.equal(fresh.predict_proba(x), strategy.predict_proba(x))
    assert (fresh.predict(x) == y).float().mean() >= 0.9


def test_a_hugging_face_resnet_has_neurons_in_every_layer():
    strategy = strategy_for(hf_resnet())
    strategy.train(stream_of(images, 8)[0])
    assert strategy.summary().front is None and strategy.masked_step_reason is None


def test_a_hidden_layer_that_steers_the_code_is_part_of_the_front():
    class Steered(Recurrent):
        def forward(self, x):
            hidden = self.hidden(x)
            return self.head(-hidden if hidden.max() > 1000 else hidden)

    strategy = nice_for(Steered())
    strategy.train(blob_benchmark(shape=(32,), per_class=4).train_stream[0])
    assert [layer.name for layer in strategy.summary().layers] == ["output"]


def test_tracing_leaves_nothing_in_a_model_that_caches():
    class Caching(nn.LayerNorm):
        positions = None

        def forward(self, x):
            if self.positions is None or self.training:
                self.positions = x.new_ones(x.size(1))
            return super().forward(x * self.positions[: len(x[0])])

    model, benchmark = nn.Sequential(Caching(12), nn.Linear(12, 6)), blob_benchmark(per_class=10)
    strategy = nice_for(model)
    strategy.train(benchmark.train_stream)
    assert accuracy(strategy, benchmark.test_stream) > 0.9


def test_texts_padded_batch_by_batch_are_learned_and_evaluated():
    def pad(items):
        x, *rest = default_collate(items)
        length = int(x["attention_mask"].sum(1).max())
        return [{name: each[:, :length] for name, each in x.items()}, *rest]

    benchmark = from_datasets(*(Rows(*texts(labels, 24, 0)) for labels in EPISODES), collate_fn=pad)
    strategy, (x, y) = strategy_for(bert(), train_mb_size=8, train_epochs=4), texts(range(6), 5, 1)
    strategy.train(benchmark.train_stream)
    assert strategy.eval(benchmark.test_stream)["NICE/context_accuracy/test_stream"] >= 0.9
    assert (strategy.predict({name: each.numpy() for name, each in x.items()}) == y).float().mean() >= 0.9
    shorter = {name: each[:, :9] for name, each in x.items()}  # No text has ten words.
    torch.testing.assert_close(strategy.predict_proba(shorter), strategy.predict_proba(x), atol=1e-3, rtol=0)
    with pytest.raises(
        ValueError, match=r"dict of \['input_ids'\], and the model was trained on a dict of \['att"
    ):
        strategy.predict({"input_ids": x["input_ids"]})
    with pytest.raises(ValueError, match="one row for each sample"):
        strategy.predict({**x, "input_ids": x["input_ids"][:3]})


def test_a_text_cnn_answers_alike_under_any_padding():
    class TextCNN(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.conv = nn.Embedding(20, 16), nn.Conv1d(16, 24, 1)
            self.head = nn.Linear(24, 6)

        def forward(self, x):
            return self.head(self.conv(self.words(x).transpose(1, 2)).relu().amax(2))

    def padded(labels, count, seed):
        x, y = tokens(labels, count, seed)
        return F.pad(x, (0, 2)), y

    strategy, (x, y) = strategy_for(TextCNN()), padded(range(6), 5, 1)
    strategy.train(stream_of(padded))
    assert (strategy.predict(x) == y).float().mean() >= 0.9
    for sides in ((0, 100), (30, 0)):
        longer = F.pad(x, sides)
        torch.testing.assert_close(
            strategy.score_samples(longer), strategy.score_samples(x), atol=0.05, rtol=0
        )
        assert torch.equal(strategy.predict(longer), strategy.predict(x))


def test_a_model_with_one_argument_gets_the_dict_itself():
    class Table(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.head = nn.EmbeddingBag(20, 4), nn.Linear(16, 6)

        def forward(self, batch):
            return {"logits": self.head(torch.cat([self.words(batch["words"]), batch["numbers"]], 1))}

    def rows(labels, count, seed):
        numbers, y = blobs(labels, per_class=count, seed=seed)
        return {"words": tokens(labels, count, seed)[0], "numbers": numbers.double()}, y

    strategy, (x, y) = nice_for(Table()), rows(range(6), 5, 1)
    strategy.train(stream_of(rows))
    assert (strategy.predict(x) == y).float().mean() >= 0.9
    x["numbers"][3, 2] = torch.nan
    with pytest.raises(ValueError, match="NaN"):
        strategy.predict(x)


@pytest.mark.parametrize("name", list(SETTINGS)[1:])
def test_the_other_strategies_read_logits_from_an_output_object_and_refuse_dicts(name):
    options = {"layers": ["classifier"]} if name == "Sleep" else {}
    strategy = build(name, model=hf_vit(), **options)
    benchmark = blob_benchmark(EPISODES[:2], shape=(3, 8, 8), per_class=16)
    strategy.train(benchmark.train_stream[0])
    assert accuracy(strategy, benchmark.test_stream[:1]) >= 0.9
    strategy.train(benchmark.train_stream[1])
    strategy.eval(benchmark.test_stream)
    with pytest.raises(ValueError, match="only NICE takes a dict"):
        build(name, model=bert(), **options).train(stream_of(texts, 2)[0])


def test_a_forward_that_fixes_the_batch_size_is_not_exported():
    class Counting(Stateful):
        def forward(self, x):
            return self.head(self.first(x.view(len(x), -1)).relu())

    strategy = strategy_for(Counting())
    strategy.train(stream_of(images, 4)[0])
    with pytest.raises(ValueError, match=r"one batch size only.*len\(x\)"):
        strategy.export()


def gpt2():
    config = transformers.GPT2Config(
        vocab_size=20, n_embd=8, n_layer=1, n_head=1, pad_token_id=0, num_labels=6
    )
    return transformers.GPT2ForSequenceClassification(config)


@pytest.mark.parametrize(
    ("make_model", "cause"),
    [
        (gpt2, r"last step is __getitem__\(\)"),
        (
            lambda: peft.get_peft_model(bert(), peft.LoraConfig(r=2)),
            "last step is a frozen Linear.*modules_to_save",
        ),
    ],
)
def test_a_model_that_does_not_end_in_a_trainable_linear_layer_is_refused_before_training(make_model, cause):
    model = make_model()
    before = copy.deepcopy(model)
    with pytest.raises(ValueError, match=cause):
        strategy_for(model).train(stream_of(texts, 2)[0])
    assert same_weights(model, before)
