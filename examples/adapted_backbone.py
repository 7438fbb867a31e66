"""An ImageNet ResNet-18 whose last blocks adapt in episode 1, beside the same backbone frozen.

It learns 60 classes of CIFAR-100: 50 in episode 1, and then 5 at a time.
Needs timm, which downloads the weights. DATA is an .npz with x_train, y_train, x_test and y_test.
"""

import argparse
from collections import OrderedDict

import numpy as np
import timm
import torch
from avalanche.benchmarks import nc_benchmark
from avalanche.training.plugins import LRSchedulerPlugin
from torch import nn
from torchvision.transforms.functional import normalize

from avalanche_nice import NICE

CLASSES, FIRST_CLASSES, EPISODES = 60, 50, 3

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", metavar="DATA")
parser.add_argument("--samples", type=int, default=300, help="training images of each class")
parser.add_argument("--size", type=int, default=32, help="the side that images are scaled to")
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--lr", type=float, default=2e-3)
parser.add_argument("--validate", action="store_true", help="score on held-out training images")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--device", default="cpu")
options = parser.parse_args()


def load(split, rows_of_a_class):
    arrays = np.load(options.data)
    x, y = torch.from_numpy(arrays[f"x_{split}"]), torch.from_numpy(arrays[f"y_{split}"]).long()
    rows = torch.cat([(y == label).nonzero()[rows_of_a_class, 0] for label in range(CLASSES)])
    x = normalize(x[rows].permute(0, 3, 1, 2) / 255, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    dataset = torch.utils.data.TensorDataset(x, y[rows])
    dataset.targets = y[rows].tolist()
    return dataset


train = load("train", slice(options.samples))
test = load("train", slice(-40, None)) if options.validate else load("test", slice(None))
benchmark = nc_benchmark(
    train, test, EPISODES, task_labels=False, shuffle=False, per_exp_classes={0: FIRST_CLASSES}
)

for name, blocks in {"frozen": [], "adapted": ["layer2", "layer3", "layer4"]}.items():
    torch.manual_seed(options.seed)
    resnet = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).requires_grad_(False)
    for block in blocks:
        resnet.get_submodule(block).requires_grad_(True)
    # A LayerNorm cannot be split into neurons, so all that is trainable before it learns in episode 1 only.
    norm = nn.LayerNorm(512, elementwise_affine=False)
    scale = nn.Upsample(options.size, mode="bilinear")
    model = nn.Sequential(OrderedDict(scale=scale, resnet=resnet, norm=norm, head=nn.Linear(512, CLASSES)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.lr, fused=True)
    strategy = NICE(
        model=model,
        optimizer=optimizer,
        plugins=[LRSchedulerPlugin(torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.4))],
        train_epochs=options.epochs,
        train_mb_size=128,
        precision="bfloat16",
        device=options.device,
        evaluator=None,
    )
    strategy.train(benchmark.train_stream)
    x, y = test.tensors
    hits = (strategy.predict(x) == y).float()
    print(strategy.summary())
    print(
        f"{name}: {hits.mean():.1%} of all classes, {hits[y < FIRST_CLASSES].mean():.1%} of episode 1's, "
        f"{hits[y >= FIRST_CLASSES].mean():.1%} of the later ones\n"
    )
