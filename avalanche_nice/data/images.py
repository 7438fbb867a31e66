"""Reading image files of any size and colour mode into one array."""

import logging
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from avalanche_nice.data.examples import Examples, Source, collect, label_names
from avalanche_nice.data.settings import DataSettings

IMAGE_SUFFIXES = {
    *(".avif", ".bmp", ".gif", ".heic", ".jfif", ".jpeg", ".jpg"),
    *(".pbm", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"),
}
LARGEST_DEFAULT_SIDE = 64
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")
_FILES_PER_TASK = 64


def read_image_folder(folder: Path, settings: DataSettings, shape: Sequence[int] | None = None) -> Source:
    """One subfolder a class, either directly or under `train` and `test` (or `val`)."""
    children = {child.name.lower(): child for child in _visible(folder) if child.is_dir()}
    splits = [folder]
    if "train" in children:
        held_out = [children[name] for name in ("test", "val", "valid", "validation") if name in children]
        splits = [children["train"], *held_out[:1]]
    listings = [_classes_of(split) for split in splits]
    shape = shape or _common_shape([file for file, _ in listings[0]], settings.image_size)
    parts = []
    for listing in listings:
        files, labels = zip(*listing, strict=True)
        parts.append(Examples(read_images(files, shape, settings.memory_limit), label_names(labels)))
    return Source(*parts)


def image_files(folder: Path) -> list[Path]:
    """All images under `folder`, without hidden files and files of other kinds."""
    files = []
    for child in _visible(folder):
        if child.is_dir():
            files += image_files(child)
        elif child.suffix.lower() in IMAGE_SUFFIXES:
            files.append(child)
    return files


def read_images(files: Sequence[Path], shape: Sequence[int], memory_limit: int) -> np.ndarray:
    """The files as uint8 (count, channels, height, width)."""

    def chunks() -> Iterator[np.ndarray]:
        # A window at a time, so that decoded images do not pile up ahead of the disk.
        window = 16 * _FILES_PER_TASK
        with ThreadPoolExecutor() as pool:
            for start in range(0, len(files), window):
                starts = range(start, min(start + window, len(files)), _FILES_PER_TASK)
                groups = [files[first : first + _FILES_PER_TASK] for first in starts]
                yield from pool.map(partial(_decode_all, shape=shape), groups)

    return collect(chunks(), memory_limit)


def _visible(folder: Path) -> list[Path]:
    children = (child for child in folder.iterdir() if not child.name.startswith((".", "__MACOSX")))
    return sorted(children, key=lambda child: child.name)


def _classes_of(folder: Path) -> list[tuple[Path, str]]:
    listing = []
    for child in _visible(folder):
        files = image_files(child) if child.is_dir() else []
        listing += [(file, child.name) for file in files]
        if not files and (child.is_dir() or child.suffix.lower() in IMAGE_SUFFIXES):
            logging.getLogger(__name__).warning("Skipped %s: it is not a folder of images.", child)
    if not listing:
        raise ValueError(f"{folder} has no class folders with images; lay it out as {folder}/CLASS/1.png.")
    return listing


def _common_shape(files: Sequence[Path], size: int | tuple[int, int] | None) -> tuple[int, ...]:
    headers = []
    for file in files:
        with _opened(file) as image:
            headers.append((Image.getmodebase(image.mode) != "L", image.height, image.width))
    is_colour, heights, widths = np.array(headers).T
    if size is None:
        sides = np.median([heights, widths], axis=1)
        sides *= min(1, LARGEST_DEFAULT_SIDE / sides.max())
        size = (max(1, round(sides[0])), max(1, round(sides[1])))
    return (3 if is_colour.any() else 1, *((size, size) if isinstance(size, int) else size))


def _decode_all(files: Sequence[Path], shape: Sequence[int]) -> np.ndarray:
    return np.stack([_decode(file, shape) for file in files])


def _decode(file: Path, shape: Sequence[int]) -> np.ndarray:
    channels, height, width = shape
    with _opened(file) as image:
        # JPEG can decode straight to a fraction of its size.
        image.draft(None, (2 * max(height, width),) * 2)
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode == "F":
            raise ValueError("floating-point pixels have no fixed range; save the images as an .npz")
        if image.mode.startswith("I"):
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image.convert("L" if channels == 1 else "RGB").resize(
            (width, height), Image.Resampling.BILINEAR
        )
        return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)


@contextmanager
def _opened(file: Path) -> Iterator[Image.Image]:
    try:
        Image.init()
        with Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN]) as image:
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"Cannot read the image {file}: {error}. Convert it or remove it.") from error
