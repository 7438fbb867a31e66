"""Feature sets of several kinds for `scripts/small_data_study.py`. It downloads three small models.

Each file holds `x_NAME` and `y_NAME` for the parts train, val and test, in a fixed random order.
"""

import argparse
import subprocess
from collections.abc import Callable
from email import message_from_string
from pathlib import Path

import numpy as np
import pandas as pd
import timm
import torch
from sklearn.datasets import load_digits, load_wine
from torch import Tensor, nn
from torchvision.datasets import MNIST
from torchvision.transforms.v2.functional import normalize
from transformers import AutoModel, AutoTokenizer

SECTIONS = [
    "games",
    "sound",
    "mail",
    "graphics",
    "net",
    "fonts",
    "science",
    "text",
    "math",
    "admin",
    "web",
    "x11",
]
PARTS = ("train", "val", "test")


def split(y: np.ndarray, most: tuple[int, int, int]) -> list[np.ndarray]:
    """Rows for each part: of a class, up to a quarter for testing, a quarter for validation, and the rest."""
    rng, parts = np.random.default_rng(0), []
    for label in np.unique(y):
        rows = rng.permutation(np.flatnonzero(y == label))
        ends = np.cumsum([min(most[2], len(rows) // 4), min(most[1], len(rows) // 4), most[0]])
        parts.append(np.split(rows, ends)[2::-1])
    return [np.concatenate(rows) for rows in zip(*parts, strict=True)]


@torch.inference_mode()
def save(
    path: Path, x: np.ndarray, y: np.ndarray, most: tuple[int, int, int], encode: Callable = np.asarray
) -> None:
    if path.exists():
        return
    arrays, y = {}, np.unique(y, return_inverse=True)[1]
    for part, rows in zip(PARTS, split(y, most), strict=True):
        batches = np.array_split(x[rows], len(rows) // 32 + 1)
        arrays[f"x_{part}"] = np.concatenate([encode(batch) for batch in batches], dtype=np.float32)
        arrays[f"y_{part}"] = y[rows]
    np.savez(path, **arrays)
    print(path, flush=True)


def image_encoder(model: Callable[[Tensor], Tensor], size: int) -> Callable[[np.ndarray], Tensor]:
    def encode(images: np.ndarray) -> Tensor:
        x = nn.functional.interpolate(
            torch.from_numpy(images).permute(0, 3, 1, 2) / 255, size, mode="bicubic"
        )
        with torch.autocast("cpu", torch.bfloat16):
            return model(normalize(x, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])).float()

    return encode


def sentence_encoder(name: str) -> Callable[[np.ndarray], Tensor]:
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name)

    def encode(sentences: np.ndarray) -> Tensor:
        tokens = tokenizer(sentences.tolist(), padding=True, return_tensors="pt")
        sums = (model(**tokens).last_hidden_state * tokens["attention_mask"][..., None]).sum(1)
        return nn.functional.normalize(sums)

    return encode


def package_descriptions() -> pd.DataFrame:
    """Debian's one-line descriptions with their section, one for each source package."""
    listing = subprocess.run(["apt-cache", "dumpavail"], capture_output=True, text=True, check=True).stdout
    entries = [message_from_string(entry) for entry in listing.split("\n\n")]
    rows = [
        (each.get("Source", each["Package"]).split()[0], each["Description"].splitlines()[0], each["Section"])
        for each in entries
        if each["Section"] in SECTIONS
    ]
    table = pd.DataFrame(rows, columns=["source", "text", "section"])
    return table.sort_values(["source", "text"]).drop_duplicates("source").drop_duplicates("text")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    for name in ("cifar10", "cifar100"):
        parser.add_argument(f"--{name}", required=True, help="an .npz file with x_train and y_train")
    parser.add_argument("--mnist", required=True, help="torchvision's root folder")
    parser.add_argument("--tables", nargs="*", type=Path, default=[], help="CSV files with a column `label`")
    arguments = parser.parse_args()
    out, most = arguments.out, (500, 100, 100)
    out.mkdir(parents=True, exist_ok=True)

    save(out / "digits.npz", *load_digits(return_X_y=True), most)
    save(out / "wine.npz", *load_wine(return_X_y=True), most)
    mnist = MNIST(arguments.mnist)
    save(out / "mnist.npz", mnist.data.flatten(1).numpy() / 255, mnist.targets.numpy(), most)
    for path in arguments.tables:
        table = pd.read_csv(path)
        save(
            out / f"{path.stem}.npz", table.drop(columns="label").to_numpy(), table["label"].to_numpy(), most
        )
    packages, encode = package_descriptions(), sentence_encoder("sentence-transformers/all-MiniLM-L6-v2")
    save(out / "sentences.npz", packages["text"].to_numpy(), packages["section"].to_numpy(), most, encode)

    ten, hundred = np.load(arguments.cifar10), np.load(arguments.cifar100)
    resnet = image_encoder(timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval(), 128)
    dino = AutoModel.from_pretrained("facebook/dinov2-small")
    save(out / "photos.npz", ten["x_train"], ten["y_train"], most, resnet)
    for name, encode in (
        ("resnet18", resnet),
        ("dinov2", image_encoder(lambda x: dino(x).pooler_output, 112)),
    ):
        save(out / f"cifar100-{name}.npz", hundred["x_train"], hundred["y_train"], (100, 30, 30), encode)


if __name__ == "__main__":
    main()
