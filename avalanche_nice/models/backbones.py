"""Pretrained encoders by name, from the Hugging Face hub or a folder. No code of theirs is ever run."""

import hashlib
import json
import re
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

Medium = Literal["images", "text"]

DEFAULTS: dict[Medium, str] = {
    "images": "facebook/dinov2-small",
    "text": "sentence-transformers/all-MiniLM-L6-v2",
}
_FILES = [
    "*config.json",
    "model*.safetensors*",
    "tokenizer*",
    "*token*.json",
    "vocab*",
    "merges.txt",
    "*.model",
    "1_Pooling/config.json",
]
_MOST_TOKENS = 512
# The local backbones that this process was shown, by their digest.
_folders: dict[str, Path] = {}


@dataclass(frozen=True)
class Backbone:
    """`revision` is the hub's commit, or the digest of a folder's files. `size` replaces its own images'."""

    name: str
    revision: str
    reads: Medium
    size: tuple[int, int] | None = None

    @classmethod
    def find(cls, name: str, reads: Medium, size: tuple[int, int] | None = None) -> "Backbone":
        """The present revision of a hub name, of a folder, or of the default for "auto"."""
        name = DEFAULTS[reads] if name == "auto" else name
        given = Path(name).expanduser()
        if given.is_dir():
            folder, name = _checked(given.resolve(), name), given.resolve().name
            _keep(folder, revision := _digest(folder))
        else:
            if given.is_absolute() or name.startswith((".", "~")):
                raise ValueError(f"The backbone's folder {name} does not exist.")
            name = _on_hub(name)
            folder = _from_hub(name, None)
            revision = folder.name
        if (own := _medium_of(folder)) != reads:
            raise ValueError(f"The backbone {name} reads {own}, and this data needs one for {reads}.")
        return cls(name, revision, reads, size)

    @property
    def is_local(self) -> bool:
        """Then `name` is that of its folder, without the path."""
        return "/" not in self.name

    def folder(self) -> Path:
        """A pinned revision in the hub's cache needs no network."""
        if not self.is_local:
            return _from_hub(self.name, self.revision)
        for folder in filter(None, (_cached(self.revision), _folders.get(self.revision))):
            if _digest(folder) == self.revision:
                return folder
        raise ValueError(
            f"The model's backbone came from a folder called {self.name}, which this machine has not seen. "
            "Name it once, with --set data.backbone=FOLDER or NICEClassifier.load(path, backbone=FOLDER)."
        )

    def confirm(self, name: str) -> None:
        """Refuse the name or folder of any other backbone. A folder is used from then on."""
        folder = Path(name).expanduser()
        if self.is_local and folder.is_dir() and _digest(folder) == self.revision:
            _keep(folder.resolve(), self.revision)
        elif name != "auto" and (folder.is_dir() or self.name not in (name, _on_hub(name))):
            raise ValueError(
                f"{name} is not the backbone that the model was trained with, {self.name} at revision "
                f"{self.revision[:8]}. Another one needs a new model."
            )

    def encoder(self, device: str = "cpu") -> Any:
        return _encoder(self, device)


@dataclass(frozen=True)
class Resize:
    """The middle `share` of a picture, scaled to `height` x `width` with one of Pillow's filters.

    With `keeps_aspect`, that is the share of the largest middle part that has this shape.
    """

    height: int
    width: int
    share: float = 1.0
    keeps_aspect: bool = False
    filter: str = "BILINEAR"

    def __call__(self, image: Image.Image) -> np.ndarray:
        """Bytes, with the channels first."""
        size = np.array(image.size, dtype=float)
        target = np.array([self.width, self.height])
        part = self.share * (target * (size / target).min() if self.keeps_aspect else size)
        left, top = (size - part).clip(min=0) / 2
        box = (left, top, size[0] - left, size[1] - top)
        resized = image.resize((self.width, self.height), Image.Resampling[self.filter], box)
        return np.atleast_3d(np.asarray(resized)).transpose(2, 0, 1)


class ImageEncoder(nn.Module):
    """From RGB pixels between 0 and 255, as `resize` gives them, to one vector an image."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.is_timm = "architecture" in _read_json(folder / "config.json")
        self.resize, mean, deviation = self._load_timm(folder) if self.is_timm else self._load_other(folder)
        self.register_buffer("mean", 255 * torch.tensor(mean).view(-1, 1, 1))
        self.register_buffer("deviation", 255 * torch.tensor(deviation).view(-1, 1, 1))

    def forward(self, pixels: Tensor) -> Tensor:
        result = self.network((pixels - self.mean) / self.deviation)
        if self.is_timm:
            return result
        return result.pooler_output.flatten(1) if self.has_pooler else result.last_hidden_state[:, 0]

    def change_size(self, height: int, width: int) -> None:
        try:
            self(torch.zeros(1, 3, height, width))
        except (AssertionError, RuntimeError, ValueError) as error:
            raise ValueError(
                f"The backbone cannot read images of {height} x {width}. Leave out data.image_size, for its "
                f"own {self.resize.height} x {self.resize.width}."
            ) from error
        self.resize = replace(self.resize, height=height, width=width)

    def _load_timm(self, folder: Path) -> tuple[Resize, Any, Any]:
        import timm

        # Left to choose, timm would take any weights in the folder, and read them with torch.load.
        weights = {"source": "", "file": str(folder / "model.safetensors")}
        self.network = timm.create_model(
            f"local-dir:{folder}", pretrained=True, pretrained_cfg_overlay=weights, num_classes=0
        )
        own = timm.data.resolve_model_data_config(self.network)
        _, height, width = own["input_size"]
        keeps_aspect = own["crop_mode"] != "squash"
        resize = Resize(height, width, min(own["crop_pct"], 1.0), keeps_aspect, own["interpolation"].upper())
        return resize, own["mean"], own["std"]

    def _load_other(self, folder: Path) -> tuple[Resize, Any, Any]:
        from transformers import AutoImageProcessor

        network, missing = _transformer(folder)
        self.network = getattr(network, "vision_model", network)
        own = AutoImageProcessor.from_pretrained(folder, trust_remote_code=False).to_dict()
        size = {key: value for key, value in dict(own["size"]).items() if value}
        sides = [size.get("shortest_edge") or size[side] for side in ("height", "width")]
        crop = dict(own["crop_size"]) if own.get("do_center_crop") else {}
        height, width = crop.get("height", sides[0]), crop.get("width", sides[1])
        share = min(own.get("crop_pct") or height / sides[0], 1.0)
        filter_name = Image.Resampling(int(own.get("resample", 2))).name
        with torch.no_grad():
            pooled = self.network(torch.zeros(1, 3, height, width)).get("pooler_output")
        # A classifier's checkpoint holds no pooler, and the one that is made up for it is random.
        self.has_pooler = pooled is not None and not any("pooler" in key for key in missing)
        mean, deviation = (own["image_mean"], own["image_std"]) if own.get("do_normalize") else ([0.0], [1.0])
        return Resize(height, width, share, "shortest_edge" in size, filter_name), mean, deviation


class TextEncoder(nn.Module):
    """From tokens to one vector of length 1 a text, pooled as its authors did, or by the mean."""

    def __init__(self, folder: Path) -> None:
        from transformers import AutoTokenizer

        super().__init__()
        self.tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        if self.tokenizer.pad_token is None:
            self.tokenizer.pad_token = self.tokenizer.eos_token
        self.tokenizer.padding_side = "right"
        network, _ = _transformer(folder)
        self.network = network.get_encoder() if network.config.is_encoder_decoder else network
        limit = _read_json(folder / "sentence_bert_config.json").get("max_seq_length", _MOST_TOKENS)
        self.max_length = min(limit, self.tokenizer.model_max_length)
        pooling = _read_json(folder / "1_Pooling" / "config.json")
        self.takes_first = bool(pooling.get("pooling_mode_cls_token")) or pooling.get("pooling_mode") == "cls"
        self.width: int = network.config.hidden_size

    def tokens(self, texts: Sequence[str]) -> tuple[Tensor, Tensor]:
        found = self.tokenizer(
            list(texts), padding=True, truncation=True, max_length=self.max_length, return_tensors="pt"
        )
        return found["input_ids"], found["attention_mask"]

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        states = self.network(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        pooled = states[:, 0] if self.takes_first else (states * attention_mask[..., None]).sum(1)
        return nn.functional.normalize(pooled)


@lru_cache(2)
def _encoder(backbone: Backbone, device: str) -> nn.Module:
    folder = backbone.folder()
    try:
        with torch.random.fork_rng(devices=[]):
            encoder = (ImageEncoder if backbone.reads == "images" else TextEncoder)(folder)
    except (ImportError, OSError, KeyError, RuntimeError, ValueError) as error:
        raise _unavailable(backbone.name, error) from error
    encoder.eval().requires_grad_(False)
    if isinstance(encoder, ImageEncoder) and backbone.size:
        encoder.change_size(*backbone.size)
    return encoder.to(device)


def _on_hub(name: str) -> str:
    return name if "/" in name else f"timm/{name}"


def _from_hub(name: str, revision: str | None) -> Path:
    try:
        return _checked(_download(name, revision), name)
    except (ImportError, OSError) as error:
        raise _unavailable(name, error) from error


def _checked(folder: Path, name: str) -> Path:
    # Any other kind of weights is a pickle.
    if not (folder / "config.json").exists() or not any(folder.glob("model*.safetensors")):
        raise _unavailable(name, ValueError("it needs a config.json and weights in model.safetensors"))
    return folder


def _download(name: str, revision: str | None) -> Path:
    from huggingface_hub import constants, snapshot_download

    cached = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "snapshots", revision or "")
    if re.fullmatch("[0-9a-f]{40}", revision or "") and any(cached.glob("model*.safetensors")):
        return cached
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=_FILES))
    except Exception as error:  # The hub's HTTP client has kinds of its own, which vary by version.
        raise OSError(error) from error


def _cached(digest: str) -> Path:
    return Path(torch.hub.get_dir(), "avalanche_nice", Path(digest).name)


def _keep(folder: Path, digest: str) -> None:
    """Copy a local backbone into the user's cache, so that a saved model finds it by its digest alone."""
    _folders[digest], cached = folder, _cached(digest)
    # Where the cache is read-only, each process has to be shown the folder.
    with suppress(OSError):
        if cached.is_dir():
            if _digest(cached) == digest:
                return
            shutil.rmtree(cached)
        cached.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cached.parent) as draft:
            for path in _files_in(folder):
                copy = Path(draft, digest, path.relative_to(folder))
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, copy)
            Path(draft, digest).rename(cached)


def _files_in(folder: Path) -> list[Path]:
    return sorted({path for pattern in _FILES for path in folder.glob(pattern) if path.is_file()})


def _digest(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in _files_in(folder):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def _medium_of(folder: Path) -> Medium:
    is_timm = "architecture" in _read_json(folder / "config.json")
    return "images" if is_timm or (folder / "preprocessor_config.json").exists() else "text"


def _transformer(folder: Path) -> tuple[Any, list[str]]:
    """The network without any head, and the names of the weights that its file lacks."""
    from transformers import AutoModel
    from transformers.utils import logging

    # The library would list the unused head's weights as if something were wrong.
    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        network, report = AutoModel.from_pretrained(
            folder, trust_remote_code=False, use_safetensors=True, output_loading_info=True
        )
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()
    if lacking := [key for key in report["missing_keys"] if not re.search("pooler|mask_token|batches", key)]:
        raise ValueError(f"its file lacks weights such as {min(lacking)}")
    return network.float().eval(), list(report["missing_keys"])


def _read_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}


def _unavailable(name: str, error: Exception) -> ValueError:
    cause = (str(error).strip() or repr(error)).splitlines()[0].rstrip(".")
    return ValueError(
        f"Cannot load the backbone {name}: {cause}. A backbone needs the Hugging Face hub or a folder, and "
        "`pip install 'avalanche-nice[backbones]'`. To train without one, give --backbone none."
    )
