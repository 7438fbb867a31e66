"""CUB-200-2011 as ResNet-50 embeddings, which are extracted once and cached beside the images."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path

import pandas as pd
import torch
from torch import Tensor, nn
from torchvision.datasets.folder import default_loader
from torchvision.datasets.utils import download_and_extract_archive
from torchvision.models import ResNet50_Weights, resnet50
from tqdm import tqdm

from avalanche_nice.training.files import atomic_path

_URL = "https://data.caltech.edu/records/65de6-vp158/files/CUB_200_2011.tgz"
_MD5 = "97eceeb196236b17998738112f37df78"
# The original ImageNet weights, which are those that existed when the sleep paper was written.
_WEIGHTS = ResNet50_Weights.IMAGENET1K_V1
_BATCH_SIZE = 32


def cub200_embeddings(
    root: str | os.PathLike[str], device: str = "cpu", weights: str | None = None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Training inputs and labels, then test inputs and labels. Each input has 2,048 features.

    `weights` is a file with a ResNet-50's state dict; by default torchvision's are used.
    """
    folder = Path(root) / "CUB_200_2011"
    if not folder.exists():
        download_and_extract_archive(_URL, folder.parent, md5=_MD5)
    listing = pd.concat(
        [
            pd.read_csv(folder / f"{name}.txt", sep=" ", names=["id", name], index_col="id")
            for name in ("images", "image_class_labels", "train_test_split")
        ],
        axis=1,
    )
    if listing.isna().any(axis=None):
        raise ValueError(f"The lists in {folder} do not name the same images; unpack the archive again.")

    source = Path(weights).read_bytes() if weights else str(_WEIGHTS).encode()
    key = hashlib.sha256(source + "\n".join(listing["images"]).encode()).hexdigest()[:12]
    cache = folder / f"resnet50-{key}.pt"
    if not cache.exists():
        embeddings = embed_images(
            [folder / "images" / name for name in listing["images"]], _backbone(weights), device
        )
        with atomic_path(cache) as draft, draft.open("wb") as file:
            torch.save(embeddings, file)
    x = torch.load(cache, weights_only=True)
    y = torch.tensor(listing["image_class_labels"].to_numpy() - 1)
    is_train = torch.tensor(listing["train_test_split"].to_numpy() == 1)
    return x[is_train], y[is_train], x[~is_train], y[~is_train]


@torch.no_grad()
def embed_images(files: Sequence[Path], backbone: nn.Module, device: str = "cpu") -> Tensor:
    """The backbone's output for each image, after ImageNet's resizing, centre crop and standardising."""
    backbone, prepare = backbone.to(device).eval(), _WEIGHTS.transforms()
    parts = []
    for start in tqdm(range(0, len(files), _BATCH_SIZE), desc="Embedding", unit="batch", disable=None):
        images = [prepare(default_loader(str(file))) for file in files[start : start + _BATCH_SIZE]]
        parts.append(backbone(torch.stack(images).to(device)).cpu())
    return torch.cat(parts)


def _backbone(weights: str | None) -> nn.Module:
    network = resnet50(weights=None if weights else _WEIGHTS)
    if weights:
        network.load_state_dict(torch.load(weights, map_location="cpu", weights_only=True))
    network.fc = nn.Identity()
    return network
