import copy

import numpy as np
import pytest
import torch
from avalanche.benchmarks.utils import make_avalanche_dataset
from avalanche.benchmarks.utils.transform_groups import TransformGroups
from helpers import benchmark_of, same_weights
from PIL import Image
from replay_helpers import OURS, build, inputs_seen_by, trained
from torchvision import transforms

from avalanche_nice import load_checkpoint, save_checkpoint
from avalanche_nice.baselines import AGEM, DER, ER, FDR, XDER, GDumb, ICaRL, TAMiL

EPISODES = ((0, 1), (2, 3), (4, 5))
# Noise below 0.001 marks an input as augmented, and leaves the pixels readable.
NOISY = transforms.Compose([transforms.ToTensor(), lambda x: x + (0.1 + 0.9 * torch.rand(())) / 1000])


class Pictures(torch.utils.data.Dataset):
    """PIL images, as torchvision's data sets give them; a pixel's value divided by 40 is the label."""

    def __init__(self, transform=None, vary=False):
        self.targets = [label for label in range(6) for _ in range(12)]
        noise = np.random.default_rng(0).integers(40, size=(72, 2, 2, 3))
        self.data = (noise + 40 * np.array(self.targets).reshape(-1, 1, 1, 1)).astype(np.uint8)
        self.transform, self.vary = transform, vary

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        image = Image.fromarray(self.data[index])
        if self.vary:
            image = image.resize((2 + index % 3, 2)).convert(("RGB", "L", "CMYK")[index % 3])
        return self.transform(image) if self.transform else image, self.targets[index]


def augmented_stream(where="benchmark"):
    if where == "dataset":
        return benchmark_of(Pictures(NOISY), Pictures(transforms.ToTensor()), EPISODES).train_stream
    options = {"train_transform": NOISY, "eval_transform": transforms.ToTensor()}
    return benchmark_of(Pictures(), Pictures(), EPISODES, **options).train_stream


def noise_of(x):
    return x.flatten(1)[:, 0] - (x.flatten(1)[:, 0] * 255).round() / 255


@pytest.mark.parametrize("where", ["benchmark", "dataset"])
@pytest.mark.parametrize("method", OURS)
def test_the_memory_keeps_raw_samples(method, where):
    strategy = trained(build(method), augmented_stream(where))
    stored = torch.stack(strategy.memory.raw_inputs).numpy()
    assert stored.dtype == np.uint8
    assert {one.tobytes() for one in stored} <= {one.tobytes() for one in Pictures().data}
    if method is not FDR:
        assert (stored[:, 0, 0, 0] // 40).tolist() == strategy.memory["y"].tolist()


@pytest.mark.parametrize("method", [*OURS, ER, DER, GDumb, AGEM, ICaRL])
def test_each_draw_is_augmented_afresh(method):
    stream = augmented_stream()
    settings = {"contrastive_weight": 0} if method is XDER else {}
    strategy = build(method, mem_size=6, train_epochs=4, **settings)
    model = strategy.model.feature_extractor.model if method is ICaRL else strategy.model
    strategy.train(stream[0])
    seen = inputs_seen_by(model)
    strategy._update_memory = lambda: None
    strategy.train(stream[1])
    x = torch.cat(seen)
    noise = noise_of(x[x.flatten(1)[:, 0] < 79.5 / 255])
    assert noise.min() > 9e-5 and len(noise.round(decimals=6).unique()) > 0.8 * len(noise) > 6


def test_views_are_made_from_unaugmented_inputs():
    given = []
    trained(build(XDER, views=lambda x: given.append(x) or x), augmented_stream()[:2])
    assert noise_of(torch.cat(given)).abs().max() < 1e-6


@pytest.mark.parametrize("method", OURS)
def test_a_resumed_run_with_augmentation_equals_an_unbroken_one(method, tmp_path):
    stream = augmented_stream()
    unbroken = trained(build(method), stream[:2])
    save_checkpoint(unbroken, tmp_path / "saved.pt")
    unbroken.train(stream[2])
    resumed = build(method)
    load_checkpoint(resumed, tmp_path / "saved.pt")
    resumed.train(stream[2])
    assert same_weights(unbroken.model, resumed.model)


@pytest.mark.parametrize("method", OURS)
@pytest.mark.filterwarnings("error:Replay cannot")
def test_raw_images_of_many_sizes_and_modes_are_kept_whole_and_augmented_afresh(method, tmp_path):
    resize = transforms.Compose([lambda image: image.convert("RGB"), transforms.Resize((2, 2))])
    options = {
        "train_transform": transforms.Compose([resize, NOISY]),
        "eval_transform": transforms.Compose([resize, transforms.ToTensor()]),
    }
    pictures, settings = Pictures(vary=True), {"contrastive_weight": 0} if method is XDER else {}
    stream = benchmark_of(pictures, Pictures(), EPISODES, **options).train_stream
    first, strategy = trained(build(method, **settings), stream[:2]), build(method, **settings)
    save_checkpoint(first, tmp_path / "saved.pt")
    load_checkpoint(strategy, tmp_path / "saved.pt")
    stored = [one.numpy() for one in strategy.memory.raw_inputs]
    originals = [np.array(image if image.mode == "L" else image.convert("RGB")) for image, _ in pictures]
    assert all(any(np.array_equal(one, each) for each in originals) for one in stored)
    assert {one.shape for one in stored} == {(2, 2, 3), (2, 3), (2, 4, 3)}
    labels_and_logits = 20 * (16 if method is TAMiL else 32)
    assert strategy.memory.nbytes() == sum(one.size for one in stored) + labels_and_logits

    seen = inputs_seen_by(strategy.model)
    strategy._update_memory = lambda: None
    strategy.train(stream[2])
    x = torch.cat(seen)
    noise = noise_of(x[x.flatten(1)[:, 0] < 159.5 / 255])
    assert noise.min() > 9e-5 and len(noise.unique()) > 0.8 * len(noise) > 40


def test_randomness_outside_the_transforms_is_named_and_theirs_is_still_repeated():
    class Shaky(Pictures):
        def __getitem__(self, index):
            image, label = super().__getitem__(index)
            return image.rotate(90 * int(torch.randint(4, ()))), label

    options = {"train_transform": NOISY, "eval_transform": transforms.ToTensor()}
    stream = benchmark_of(Shaky(), Pictures(), EPISODES, **options).train_stream
    with pytest.warns(UserWarning, match="cannot repeat all of this dataset's augmentation"):
        assert len(trained(build(FDR), stream).memory.raw_inputs) == 18


def test_raw_inputs_that_format_1_stacked_go_on_as_they_would_have():
    stream = augmented_stream()
    unbroken = trained(build(FDR), stream[:2])
    resumed, state = copy.deepcopy(unbroken), unbroken.state_dict()
    state["memory"]["x"] = torch.stack(state["memory"]["x"])
    resumed.load_state_dict(state)
    for strategy in (unbroken, resumed):
        torch.manual_seed(0)
        strategy.train(stream[2])
    assert same_weights(unbroken.model, resumed.model)


def test_transforms_that_change_between_episodes_are_refused():
    stream = augmented_stream()
    strategy, changed = trained(build(FDR), stream[:1]), stream[1]
    flip = TransformGroups({"train": lambda x: x.flip(2)})
    changed.dataset = make_avalanche_dataset(changed.dataset, transform_groups=flip)
    with pytest.raises(ValueError, match="Experience 1 has other raw inputs or eval transforms"):
        strategy.train(changed)
