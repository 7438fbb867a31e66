"""Pictures and sentences as the vectors that a backbone gives them."""

import hashlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from tqdm import tqdm

from avalanche_nice.data.examples import Conventions, Examples
from avalanche_nice.data.images import picture_of
from avalanche_nice.data.settings import DataSettings
from avalanche_nice.models.backbones import Backbone, Medium

IMAGES_PER_BATCH = 16
_TEXTS_PER_BATCH = 64


def backbone_for(medium: Medium, settings: DataSettings, earlier: Conventions | None) -> Backbone | None:
    """A trained model keeps to its own."""
    if earlier is None:
        return Backbone.find(str(settings.backbone), medium) if settings.has_backbone else None
    return earlier.backbone if earlier.backbone and earlier.backbone.reads == medium else None


def embed_images(images: Any, like: Examples, backbone: Backbone, device: str) -> Examples:
    """`like` with the vectors of `images`, which are whatever `picture_of` takes."""
    encoder, digest = backbone.encoder(device), hashlib.sha256(backbone.revision.encode())
    side = round(max(encoder.resize.height, encoder.resize.width) / encoder.resize.share)

    def prepare(index: int) -> np.ndarray:
        return encoder.resize(picture_of(images[index], side, like.conventions.white).convert("RGB"))

    def batches() -> Iterator[list[np.ndarray]]:
        # The next batch is decoded while the backbone works on this one.
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            ahead: Iterator[np.ndarray] | None = None
            for start in range(0, len(images) + IMAGES_PER_BATCH, IMAGES_PER_BATCH):
                ready, ahead = ahead, pool.map(prepare, range(len(images))[start : start + IMAGES_PER_BATCH])
                if ready is not None:
                    yield list(ready)

    # Equal pictures must get equal vectors, whatever their places in a batch.
    vectors: dict[bytes, np.ndarray] = {}
    keys: list[bytes] = []
    with _progress(len(images), "image") as bar, torch.no_grad():
        for batch in batches():
            keys += [hashlib.sha256(each.tobytes()).digest() for each in batch]
            if new := {
                key: x for key, x in zip(keys[-len(batch) :], batch, strict=True) if key not in vectors
            }:
                found = encoder(torch.from_numpy(np.stack(list(new.values()))).to(device))
                # A copy, since the pooled vectors can be a view of all tokens.
                vectors |= zip(new, found.cpu().numpy().copy(), strict=True)
            bar.update(len(batch))
    digest.update(b"".join(keys))
    return replace(
        like,
        inputs=np.stack([vectors[key] for key in keys]),
        conventions=replace(like.conventions, backbone=backbone),
        raw_digest=digest.hexdigest(),
    )


def embed_texts(texts: Sequence[str], backbone: Backbone, device: str) -> np.ndarray:
    """One row for each text, and NaN for an empty one."""
    encoder = backbone.encoder(device)
    # Texts of one length need little padding.
    distinct = sorted(set(texts) - {""}, key=lambda text: (len(text), text))
    vectors = np.full((len(distinct) + 1, encoder.width), np.nan, np.float32)
    with _progress(len(distinct), "text") as bar, torch.no_grad():
        for start in range(0, len(distinct), _TEXTS_PER_BATCH):
            batch = distinct[start : start + _TEXTS_PER_BATCH]
            found = encoder(*(part.to(device) for part in encoder.tokens(batch)))
            vectors[start : start + len(batch)] = found.cpu().numpy()
            bar.update(len(batch))
    return vectors[pd.Index(distinct, dtype=object).get_indexer(texts)]


def _progress(total: int, unit: str) -> tqdm:
    return tqdm(total=total, desc="Embedding", unit=unit, leave=False, disable=None, delay=1)
