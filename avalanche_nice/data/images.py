"""Decoding image files of any size, depth and colour mode into one array of bytes."""

import math
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps, ImageStat

from avalanche_nice.data.examples import collect
from avalanche_nice.models.backbones import Resize

IMAGE_SUFFIXES = {
    *(".avif", ".bmp", ".gif", ".heic", ".jfif", ".jpeg", ".jpg"),
    *(".pbm", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"),
}
LARGEST_DEFAULT_SIDE = 64
LARGEST_SIDE = 2048
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")
_MOST_FILES_PER_TASK = 64
_MOST_BYTES_PER_TASK = 2**22
_TASKS_AT_ONCE = 16
_WHITES = [2**bits - 1 for bits in (8, 12, 16, 24, 32)]
_SIDEWAYS = (5, 6, 7, 8)
# A drawing that is lighter than this would vanish on white.
_NEARLY_WHITE = 230


def common_form(files: Sequence[Any], size: int | tuple[int, int] | None) -> tuple[tuple[int, ...], int]:
    """A shape (channels, height, width) that suits these files, and their value of white."""
    headers, white = [], _WHITES[0]
    for file in files:
        is_file = isinstance(file, str | os.PathLike)
        with _opened(file) if is_file else nullcontext(picture_of(file, 0)) as image:
            if (values := _deep_values(image, file)) is not None:
                white = max(white, _white_of(values))
            headers.append(
                (_is_colour(image), *(_upright_sides(image) if values is None else values.shape[:2]))
            )
    is_colour, heights, widths = np.array(headers).T
    if size is None:
        sides = np.median([heights, widths], axis=1)
        sides *= min(1, LARGEST_DEFAULT_SIDE / sides.max())
        size = (max(1, round(sides[0])), max(1, round(sides[1])))
    height, width = (size, size) if isinstance(size, int) else size
    if height * width > LARGEST_SIDE**2:
        raise ValueError(f"data.image_size={size} is too large to train on; use at most {LARGEST_SIDE}.")
    return (3 if is_colour.any() else 1, height, width), white


def count_colour(files: Sequence[Path]) -> int:
    count = 0
    for file in files:
        with _opened(file) as image:
            count += _is_colour(image)
    return count


def read_images(
    files: Sequence[Any], shape: Sequence[int], memory_limit: int, white: int = 255
) -> np.ndarray:
    """The files as uint8 (count, channels, height, width). `white` is for images of more than 8 bits."""
    needed, folder = len(files) * math.prod(shape), tempfile.gettempdir()
    if needed > memory_limit and needed > shutil.disk_usage(folder).free:
        raise ValueError(
            f"{len(files)} images of {shape[1]} x {shape[2]} take {needed / 2**30:.1f} GiB, more than is "
            f"free in {folder}. Lower data.image_size, or point TMPDIR at a larger disk."
        )
    per_task = max(1, min(_MOST_FILES_PER_TASK, _MOST_BYTES_PER_TASK // math.prod(shape)))
    tasks = [files[start : start + per_task] for start in range(0, len(files), per_task)]

    def chunks() -> Iterator[np.ndarray]:
        # A few tasks at a time, so that decoded images do not pile up ahead of the disk.
        with ThreadPoolExecutor() as pool:
            for start in range(0, len(tasks), _TASKS_AT_ONCE):
                decode = partial(_decode_all, shape=shape, white=white)
                yield from pool.map(decode, tasks[start : start + _TASKS_AT_ONCE])

    return collect(chunks(), memory_limit)


def picture_of(source: Any, side: int, white: int = 255) -> Image.Image:
    """A file, a Pillow image or an array of bytes as an upright, opaque picture with 8 bits a channel.

    A file may come smaller than it is, though still large enough for `side` pixels each way.
    """
    if isinstance(source, str | os.PathLike):
        with _opened(Path(source)) as image:
            # JPEG can decode straight to a fraction of its size.
            image.draft(None, (2 * side, 2 * side))
            return _plain(image, _deep_values(image, Path(source)), white)
    if not isinstance(source, Image.Image):
        source = _from_array(np.asarray(source))
    return _plain(source, _deep_values(source, None), white)


def _from_array(pixels: np.ndarray) -> Image.Image:
    if pixels.ndim == 3 and pixels.shape[0] in (1, 3, 4) and pixels.shape[2] not in (1, 3, 4):
        pixels = np.moveaxis(pixels, 0, 2)
    if pixels.dtype != np.uint8 or pixels.ndim < 2 or pixels.shape[2:] not in ((), (1,), (3,), (4,)):
        raise ValueError(
            "An image is a file, a Pillow image, or uint8 pixels with 1, 3 or 4 channels, and not "
            f"{pixels.dtype} {pixels.shape}."
        )
    return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)


def _upright_sides(image: Image.Image) -> tuple[int, int]:
    # Pillow gives the size of a TIFF as it stands upright.
    is_sideways = image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in _SIDEWAYS
    return (image.width, image.height) if is_sideways else (image.height, image.width)


def _is_colour(image: Image.Image) -> bool:
    return Image.getmodebase(image.mode) != "L"


def _decode_all(files: Sequence[Any], shape: Sequence[int], white: int) -> np.ndarray:
    channels, height, width = shape
    resize, mode = Resize(height, width), "L" if channels == 1 else "RGB"
    return np.stack([resize(picture_of(file, max(height, width), white).convert(mode)) for file in files])


def _plain(image: Image.Image, values: np.ndarray | None, white: int) -> Image.Image:
    image = (
        ImageOps.exif_transpose(image) if values is None else _as_bytes(values, max(white, _white_of(values)))
    )
    return _on_a_background(image.convert("RGBA")) if image.has_transparency_data else image


def _as_bytes(values: np.ndarray, white: int) -> Image.Image:
    # An opaque alpha channel may lie above the colours' white.
    return Image.fromarray((values * 256 // (white + 1)).clip(max=255).astype(np.uint8))


def _on_a_background(image: Image.Image) -> Image.Image:
    visible = ImageStat.Stat(image.convert("L"), mask=image.getchannel("A").point(lambda alpha: alpha // 32))
    is_light = visible.count[0] > 0 and visible.mean[0] > _NEARLY_WHITE
    return Image.alpha_composite(Image.new("RGBA", image.size, "black" if is_light else "white"), image)


def _deep_values(image: Image.Image, file: Path | None) -> np.ndarray | None:
    """The upright pixels of a newly opened image, if it has more than 8 bits a channel."""
    if file and image.mode in ("RGB", "RGBA") and (tiles := _low_byte_tiles(image)):
        # Pillow keeps only the high bytes of 16-bit colour. In the other byte order it keeps the low ones.
        with Image.open(file, formats=[str(image.format)]) as again:
            again.tile = tiles
            high, low = (np.asarray(ImageOps.exif_transpose(each), np.int64) for each in (image, again))
        return high * 256 + low
    if image.mode[0] not in "IF":
        return None
    values = np.asarray(ImageOps.exif_transpose(image))
    if not ((values >= 0) & (values < 2**32)).all():
        raise ValueError("its pixels are negative or not finite, so they have no black and white")
    return (values * 255 + 0.5 if image.mode == "F" and values.max() <= 1 else values).astype(np.int64)


def _low_byte_tiles(image: Any) -> list[Any]:
    """Pillow's decoding instructions with the byte order swapped, or none if the image is not 16-bit."""
    swapped = []
    for tile in getattr(image, "tile", None) or ():
        raw_mode, *others = tile.args if isinstance(tile.args, tuple) else (tile.args,)
        if not (match := re.fullmatch(r"(RGB[AX]?;16)([BLN])", str(raw_mode))):
            return []
        raw_mode = match[1] + ("L" if match[2] == "B" else "B")
        swapped.append(tile._replace(args=(raw_mode, *others) if others else raw_mode))
    return swapped


def _white_of(values: np.ndarray) -> int:
    """Files seldom say how many of their bits are in use, so this takes the fewest that hold the colours."""
    brightest = np.atleast_3d(values)[..., :3].max()
    return next(white for white in _WHITES if brightest <= white)


@contextmanager
def _opened(file: Path) -> Iterator[Image.Image]:
    try:
        Image.init()
        with Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN]) as image:
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"Cannot read the image {file}: {error}. Convert it or remove it.") from error
