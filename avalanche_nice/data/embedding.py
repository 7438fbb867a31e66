"""Pictures and sentences as the vectors that a backbone gives them."""

import hashlib
import uuid
import zipfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from avalanche_nice.data.examples import Conventions, Examples, Source
from avalanche_nice.data.images import LARGEST_SIDE, picture_of
from avalanche_nice.data.settings import DataSettings
from avalanche_nice.data.splits import split_source
from avalanche_nice.models.backbones import Backbone, Medium
from avalanche_nice.training.files import atomic_path, check_writable

IMAGES_PER_BATCH = 16
_TEXTS_PER_BATCH = 64


def backbone_for(medium: Medium, settings: DataSettings, earlier: Conventions | None) -> Backbone | None:
    """A trained model keeps to its own."""
    if earlier is None:
        size = settings.image_size if medium == "images" else None
        size = (size, size) if isinstance(size, int) else size
        if settings.has_backbone and size and size[0] * size[1] > LARGEST_SIDE**2:
            raise ValueError(
                f"data.image_size={settings.image_size} is too large; use at most {LARGEST_SIDE}."
            )
        return Backbone.find(str(settings.backbone), medium, size) if settings.has_backbone else None
    return earlier.backbone if earlier.backbone and earlier.backbone.reads == medium else None


def embed_arrays(source: Source, backbone: Backbone, settings: DataSettings) -> Source:
    """Pixels as vectors. Rows that a limit such as `train_per_class` leaves unused are skipped, and NaN."""
    used = [np.arange(len(part.inputs)) for part in source.parts]
    if (settings.train_per_class or settings.test_per_class) and settings.test is None:
        # These rows include those of any seed and any cut into episodes.
        listed = settings.episodes if isinstance(settings.episodes, list) else 1
        uncut = settings.model_copy(update={"episodes": listed, "train_per_episode": None})
        split = split_source(source, uncut, seed=0)
        sides = [rows for rows in (split.train, split.test) if rows]
        used = [
            np.concatenate([every[:0], *(rows.indices for rows in sides if rows.examples is part)])
            for part, every in zip(source.parts, used, strict=True)
        ]
    parts: list[Examples] = []
    for part, rows in zip(source.parts, used, strict=True):
        # A part that is not used, such as the test data of a validation run, still needs its shape.
        rows = np.unique(rows) if len(rows) else np.arange(1)
        found = embed_images([np.moveaxis(part.inputs[row], 0, 2) for row in rows], part, backbone, settings)
        if len(rows) < len(part.inputs):
            vectors = np.full((len(part.inputs), found.inputs.shape[1]), np.nan, np.float32)
            vectors[rows] = found.inputs
            found = replace(found, inputs=vectors, raw_fingerprints=part.fingerprints)
        parts.append(found)
    return replace(source, train=parts[0], test=parts[1] if source.test else None)


def embed_images(images: Any, like: Examples, backbone: Backbone, settings: DataSettings) -> Examples:
    """`like` with the vectors of `images`, which are whatever `picture_of` takes."""
    encoder, digest = backbone.encoder(settings.device), hashlib.sha256(backbone.revision.encode())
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
    keys: list[bytes] = []
    with _known_vectors(backbone, settings.cache) as vectors, _progress(len(images), "image") as bar:
        for batch in batches():
            keys += [hashlib.sha256(each.tobytes()).digest() for each in batch]
            if new := {
                key: x for key, x in zip(keys[-len(batch) :], batch, strict=True) if key not in vectors
            }:
                with torch.no_grad():
                    found = encoder(torch.from_numpy(np.stack(list(new.values()))).to(settings.device))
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


def embed_texts(
    texts: Sequence[str], backbone: Backbone, device: str, cache: str | None = None
) -> np.ndarray:
    """One row for each text, and NaN for an empty one."""
    encoder = backbone.encoder(device)
    keys = {text: hashlib.sha256(text.encode(errors="surrogatepass")).digest() for text in set(texts) - {""}}
    with _known_vectors(backbone, cache) as vectors:
        # Texts of one length need little padding.
        new = sorted((text for text in keys if keys[text] not in vectors), key=lambda text: (len(text), text))
        with _progress(len(new), "text") as bar, torch.no_grad():
            for start in range(0, len(new), _TEXTS_PER_BATCH):
                batch = new[start : start + _TEXTS_PER_BATCH]
                found = encoder(*(part.to(device) for part in encoder.tokens(batch)))
                vectors |= zip(map(keys.__getitem__, batch), found.cpu().numpy(), strict=True)
                bar.update(len(batch))
    blank = np.full(encoder.width, np.nan, np.float32)
    return np.array([vectors[keys[text]] if text else blank for text in texts]).reshape(-1, encoder.width)


@contextmanager
def _known_vectors(backbone: Backbone, cache: str | None) -> Iterator[dict[bytes, np.ndarray]]:
    """Vectors by the digest of their input. What the block adds goes into the cache, even if it fails."""
    vectors: dict[bytes, np.ndarray] = {}
    if cache is None:
        yield vectors
        return
    folder = Path(cache, f"{backbone.revision[:16]}-{'x'.join(map(str, backbone.size or ['own']))}")
    for path in sorted(folder.glob("*.npz")):
        try:
            with np.load(path, allow_pickle=False) as stored:
                vectors |= zip(map(bytes, stored["keys"]), stored["vectors"], strict=True)
        except (ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
            raise ValueError(f"{path} is damaged; delete it to compute its vectors again.") from error
    if not (n_stored := len(vectors)):
        check_writable(folder)
    try:
        yield vectors
    finally:
        if new := list(vectors)[n_stored:]:
            # A file of its own, since other processes may be adding theirs.
            with atomic_path(folder / f"{uuid.uuid4().hex}.npz") as draft, draft.open("wb") as file:
                keys = np.frombuffer(b"".join(new), np.uint8).reshape(len(new), -1)
                np.savez(file, keys=keys, vectors=np.stack([vectors[key] for key in new]))


def _progress(total: int, unit: str) -> tqdm:
    return tqdm(total=total, desc="Embedding", unit=unit, leave=False, disable=None, delay=1)
