"""NICE on a frozen ImageNet ResNet-18: CIFAR-10 in five episodes, beside a jointly trained linear probe.

Needs timm, which downloads the weights. DATA is an .npz with x_train, y_train, x_test and y_test.
"""

import argparse

import numpy as np
import timm
import torch
from avalanche.benchmarks import nc_benchmark
from sklearn.linear_model import LogisticRegressionCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn
from torchvision.transforms.functional import normalize

from avalanche_nice import NICE

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", metavar="DATA")
parser.add_argument("--samples", type=int, default=5000, help="from each split")
parser.add_argument("--size", type=int, default=96, help="the side that images are scaled to")
parser.add_argument("--device", default="cpu")
options = parser.parse_args()
torch.manual_seed(0)


def load(split):
    arrays = np.load(options.data)
    x, y = torch.from_numpy(arrays[f"x_{split}"]), torch.from_numpy(arrays[f"y_{split}"])
    rows = torch.randperm(len(y))[: options.samples]
    x = normalize(x[rows].permute(0, 3, 1, 2) / 255, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    dataset = torch.utils.data.TensorDataset(x, y[rows])
    dataset.targets = y[rows].tolist()
    return dataset


train, test = load("train"), load("test")
resnet = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0)
backbone = nn.Sequential(nn.Upsample(options.size, mode="bilinear"), resnet).requires_grad_(False)
model = nn.Sequential(backbone, nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10))

optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, weight_decay=1e-3)
strategy = NICE(model=model, optimizer=optimizer, device=options.device, evaluator=None)
strategy.train(nc_benchmark(train, test, 5, task_labels=False, shuffle=False).train_stream)
x_test, y_test = test.tensors
print(strategy.summary())
print(f"NICE, five episodes: {(strategy.predict(x_test) == y_test).float().mean():.1%}")


@torch.no_grad()
def features(x):
    return torch.cat([backbone.eval()(batch.to(options.device)).cpu() for batch in x.split(64)]).numpy()


probe = make_pipeline(
    StandardScaler(),
    LogisticRegressionCV(Cs=[1e-3, 3e-3, 0.01, 0.03, 0.1], cv=3, scoring="accuracy", max_iter=300),
)
probe.fit(features(train.tensors[0]), train.targets)
print(f"Linear probe, all classes at once: {probe.score(features(x_test), test.targets):.1%}")
