"""Small models that between them use every operation the age rule knows."""

import torch
from torch import nn
from torch.nn import functional as F


def mlp(outputs=6, dropout=0.0):
    return nn.Sequential(
        nn.Linear(12, 48),
        nn.ReLU(),
        nn.Dropout(dropout),
        nn.Linear(48, 48),
        nn.ReLU(),
        nn.Linear(48, outputs),
    )


def cnn(outputs=6):
    return nn.Sequential(
        nn.Conv2d(3, 16, 3, padding=1),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(16, 16, 3, padding=1),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(64, 48),
        nn.ReLU(),
        nn.Linear(48, outputs),
    )


class Functional(nn.Module):
    """Written in the style of the classic tutorials, with a hard-coded view."""

    def __init__(self):
        super().__init__()
        self.conv, self.fc1, self.fc2 = nn.Conv2d(3, 16, 3), nn.Linear(144, 32), nn.Linear(32, 6)

    def forward(self, x, return_features=False):
        x = F.relu(F.max_pool2d(self.conv(x), 2)).view(-1, 144)
        x = self.fc1(x)
        x.relu_()
        return x if return_features else self.fc2(F.dropout(x, 0.0, training=self.training))


class Branches(nn.Module):
    """Residual sum, squeeze-and-excite, dense concatenation with the input, and a depthwise convolution."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 16, 3, padding=1)
        self.branch = nn.Sequential(nn.Conv2d(16, 12, 1), nn.PReLU(12), nn.Conv2d(12, 16, 3, padding=1))
        self.gate = nn.Sequential(nn.Linear(16, 8), nn.SiLU(), nn.Linear(8, 16), nn.Sigmoid())
        self.norm = nn.BatchNorm2d(19)
        self.depthwise = nn.Conv2d(19, 38, 3, groups=19)
        self.head = nn.Linear(38, 6)

    def forward(self, x):
        h = self.stem(x).relu()
        h = h + 0.5 * self.branch(h)
        batch, channels = h.shape[:2]
        h = h * self.gate(h.mean((2, 3))).view(batch, channels, 1, 1)
        h = self.depthwise(self.norm(torch.cat([x, h], dim=1))).relu()
        return self.head(F.avg_pool2d(h, h.size(3)).squeeze())


class Shuffled(nn.Module):
    """Grouped convolution, channel shuffle, chunks, a crop, a constant, and a channels-last flatten."""

    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.linspace(0.5, 1.5, 16).view(16, 1, 1))
        self.first = nn.Conv2d(3, 16, 3, padding=1)
        self.grouped = nn.Conv2d(16, 24, 3, groups=4, padding=1, padding_mode="reflect")
        self.right = nn.Sequential(nn.Conv2d(12, 12, 1), nn.InstanceNorm2d(12, affine=True), nn.GELU())
        self.head = nn.Linear(24 * 4, 6)

    def forward(self, x):
        h = self.grouped(torch.tanh(self.first(x)) * self.scale).relu()
        h = h.view(h.size(0), 4, 6, 8, 8).transpose(1, 2).reshape(h.size(0), 24, 8, 8)
        left, right = h.chunk(2, dim=1)
        h = torch.cat((left, self.right(right)), 1)[:, :, 2:6, 2:6]
        return self.head(F.max_pool2d(h, 2).permute(0, 2, 3, 1).flatten(1))


class Signal(nn.Module):
    """A 1-D conv net with a norm on its raw input and a maximum over time."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.BatchNorm1d(4), nn.Conv1d(4, 24, 3), nn.ReLU(), nn.Conv1d(24, 32, 3), nn.ELU()
        )
        self.head = nn.Linear(32, 6)

    def forward(self, x):
        return self.head(self.body(x).max(dim=2).values)


IMAGE = (3, 8, 8)
ZOO = {
    "mlp": (mlp, (12,)),
    "cnn": (cnn, IMAGE),
    "functional": (Functional, IMAGE),
    "branches": (Branches, IMAGE),
    "shuffled": (Shuffled, IMAGE),
    "signal": (Signal, (4, 10)),
}
