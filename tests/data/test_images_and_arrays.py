import os
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from avalanche_nice.data.formats import InputFormat
from avalanche_nice.data.settings import DataSettings
from avalanche_nice.data.sources import load_source, read_unlabelled

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 3, 6, 5), dtype=np.uint8)
LABELS = np.array([0, 1, 1, 0])


def load(path, **settings):
    return load_source(DataSettings(source=str(path), **settings))


def save(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)


def test_a_folder_of_mixed_images_and_stray_files_becomes_one_array(tmp_path):
    save(tmp_path / "cat/1.PNG", Image.new("RGB", (8, 8), (10, 20, 30)))
    save(tmp_path / "cat/more/2.bmp", Image.new("L", (30, 11), 77))
    save(tmp_path / "dog/3.png", Image.new("RGBA", (8, 8), (0, 0, 0, 0)))
    save(tmp_path / "dog/4.png", Image.fromarray(np.full((5, 5), 128 * 256, np.uint16)))
    for stray in ("notes.txt", "cat/Thumbs.db", "dog/._3.png", ".git/x.png", "__MACOSX/y.png"):
        (tmp_path / stray).parent.mkdir(exist_ok=True)
        (tmp_path / stray).write_text("not an image")
    train = load(tmp_path, episodes=1).train
    assert train.inputs.shape == (4, 3, 8, 8)
    assert train.inputs[:, :, 4, 4].tolist() == [[10, 20, 30], [77] * 3, [255] * 3, [128] * 3]
    assert train.labels.tolist() == ["cat", "cat", "dog", "dog"]


def test_a_photo_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 3  # Upside down.
    save(tmp_path / "a/1.png", Image.fromarray(np.array([[1, 2], [3, 4]], np.uint8)), exif=exif)
    assert load(tmp_path).train.inputs.tolist() == [[[[4, 3], [2, 1]]]]


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff"])
def test_portrait_photos_get_a_portrait_size(tmp_path, suffix):
    exif = Image.Exif()
    exif[0x0112] = 6  # Turned by a quarter.
    save(tmp_path / f"a/1.{suffix}", Image.new("RGB", (40, 20)), exif=exif)
    assert load(tmp_path).train.inputs.shape == (1, 3, 40, 20)


@pytest.mark.parametrize(
    ("dtype", "white", "suffix"),
    [
        ("u2", 256, "png"),
        ("u2", 4096, "png"),
        ("u2", 65536, "tiff"),
        ("i4", 256, "tiff"),
        ("i4", 4096, "tiff"),
        ("f4", 256, "tiff"),
    ],
)
def test_deep_images_keep_their_picture_and_their_brightness(tmp_path, dtype, white, suffix):
    for name, shades in (("bright", [0, 128, 255]), ("dark", [0, 1, 8])):
        save(
            tmp_path / f"a/{name}.{suffix}",
            Image.fromarray((np.array([shades]) * (white // 256)).astype(dtype)),
        )
    train = load(tmp_path).train
    assert train.inputs[:, 0, 0].tolist() == [[0, 128, 255], [0, 1, 8]]
    files = [tmp_path / f"a/dark.{suffix}"]
    ((_, alone),) = read_unlabelled(files, DataSettings(source=""), InputFormat.of(train))
    assert alone.inputs.ravel().tolist() == [0, 1, 8]


@pytest.mark.parametrize("step", [1, 16, 256])
def test_sixteen_bit_colour_keeps_its_picture(tmp_path, step):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header, row = (
        struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0),
        struct.pack(">B3H", 0, 0, 99 * step, 255 * step),
    )
    chunks = chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(row)) + chunk(b"IEND", b"")
    (tmp_path / "a").mkdir()
    (tmp_path / "a/1.png").write_bytes(b"\x89PNG\r\n\x1a\n" + chunks)
    assert load(tmp_path).train.inputs.ravel().tolist() == [0, 99, 255]


@pytest.mark.parametrize("ink", [0, 255])
def test_a_drawing_on_a_transparent_ground_stays_visible(tmp_path, ink):
    save(tmp_path / "a/1.png", Image.fromarray(np.array([[[ink, 255], [ink, 0]]], np.uint8)))
    assert load(tmp_path).train.inputs.ravel().tolist() == [ink, 255 - ink]


def test_later_episodes_do_not_change_the_size_or_the_colours(tmp_path):
    save(tmp_path / "a/1.png", Image.new("L", (8, 6)))
    for index in range(3):
        save(tmp_path / f"b/{index}.png", Image.new("RGB", (30, 30)))
    source = load(tmp_path)
    assert source.train.inputs.shape == (4, 1, 6, 8)
    assert source.notes[0].startswith("3 colour images are read as grey")


def test_a_huge_image_size_is_refused_before_decoding(tmp_path):
    save(tmp_path / "a/1.png", Image.new("L", (8, 6)))
    with pytest.raises(ValueError, match="image_size=100000 is too large"):
        load(tmp_path, image_size=100_000)


def test_train_and_test_folders_are_splits_and_large_folders_stay_on_disk(tmp_path):
    for split, count in (("train", 3), ("test", 1)):
        for index in range(count):
            save(tmp_path / split / f"a/{index}.png", Image.new("L", (200, 100), index))
    source = load(tmp_path, memory_limit_mb=0.001)
    assert isinstance(source.train.inputs, np.memmap)
    assert (source.train.inputs.shape, source.test.inputs.shape) == ((3, 1, 32, 64), (1, 1, 32, 64))
    assert source.digest == load(tmp_path).digest


def test_a_corrupt_image_and_a_bad_layout_are_named(tmp_path):
    save(tmp_path / "cut.png", Image.fromarray(PIXELS[0, 0]))
    with pytest.raises(ValueError, match="no class folders"):
        load(tmp_path)
    (tmp_path / "a").mkdir()
    (tmp_path / "a/cut.png").write_bytes((tmp_path / "cut.png").read_bytes()[:50])
    with pytest.raises(ValueError, match=r"a.cut\.png"):
        load(tmp_path)


@pytest.mark.parametrize(
    "arrays",
    [
        {"x": PIXELS, "y": LABELS},
        {"X_train": PIXELS.transpose(0, 2, 3, 1), "y_train": LABELS[:, None].astype(float)},
        {"train_images": np.asfortranarray(PIXELS), "train_labels": np.eye(2)[LABELS]},
        {"data": PIXELS, "target": LABELS.astype("S")},
    ],
)
@pytest.mark.parametrize("limit", [1, 1e-4])
def test_an_npz_reads_the_same_in_any_layout_in_memory_or_from_disk(tmp_path, arrays, limit):
    np.savez_compressed(tmp_path / "data.npz", **arrays)
    train = load(tmp_path / "data.npz", memory_limit_mb=limit).train
    assert np.array_equal(train.inputs, PIXELS)
    assert isinstance(train.inputs, np.memmap) == (limit < 1)
    assert train.labels.tolist() == ["0", "1", "1", "0"]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": PIXELS}, "name the arrays x and y"),
        ({"x_train": PIXELS, "y_train": LABELS, "x_test": PIXELS}, "x_test.npy has no matching labels"),
        ({"x": PIXELS, "y": LABELS[:3]}, "4 rows and y.npy has 3"),
        ({"x": [[0, 1], [2, np.nan]], "y": [0, 1]}, "row 1 of x.npy"),
        ({"x": [[0], [2]], "y": [0, np.nan]}, "row 1 of y.npy"),
        ({"x": [[0, 1], [2, 1e300]], "y": [0, 1]}, "row 1 of x.npy"),
        ({"x": np.zeros((4, 3, 3, 3)), "y": LABELS}, "data.layout"),
        ({"x_train": PIXELS, "y_train": LABELS, "x_test": PIXELS / 255, "y_test": LABELS}, "float64"),
    ],
)
def test_a_bad_npz_names_the_cause(tmp_path, arrays, message):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(ValueError, match=message):
        load(tmp_path / "data.npz")


@pytest.mark.parametrize(
    ("sizes", "test_size", "unused"),
    [
        ({"x_train": 4, "x_val": 2}, 2, None),
        ({"trainX": 4, "testX": 3}, 3, None),
        ({"x_train": 4, "x_val": 2, "x_test": 3}, 3, "x_val, y_val"),
        ({"x": 2, "x_train": 4, "x_test": 3}, 3, "x, y"),
    ],
)
def test_every_array_is_used_or_named(tmp_path, sizes, test_size, unused):
    arrays = {}
    for name, size in sizes.items():
        arrays |= {name: PIXELS[:size], name.lower().replace("x", "y"): LABELS[:size]}
    np.savez(tmp_path / "data.npz", **arrays)
    source = load(tmp_path / "data.npz")
    assert [len(part.inputs) for part in source.parts] == [4, test_size]
    assert source.notes == ([f"unused arrays in data.npz: {unused}"] if unused else [])


def load_after(tmp_path, first, later, **settings):
    for name, inputs in (("first", first), ("later", later)):
        np.savez(tmp_path / name, x=inputs, y=LABELS)
    like = InputFormat.of(load(tmp_path / "first.npz").train)
    return load_source(DataSettings(source=str(tmp_path / "later.npz"), **settings), like=like)


@pytest.mark.parametrize("shape", [(4, 3, 6, 5), (4, 90)])
@pytest.mark.parametrize(
    ("first", "later"),
    [
        (PIXELS / 255, PIXELS),
        (PIXELS / 255, PIXELS * 1.0),
        (PIXELS * 1.0, PIXELS / 255),
        (PIXELS, PIXELS / 255),
        (PIXELS, PIXELS > 127),
        (PIXELS, PIXELS * np.uint16(257)),
        (PIXELS.astype(int), PIXELS.astype(int) * 16),
    ],
)
def test_pixels_on_another_scale_are_refused_with_both_ranges(tmp_path, first, later, shape):
    ranges = f"from 0 to {float(later.max()):.5g}, and the training .* from 0 to {first.max():.5g}"
    with pytest.raises(ValueError, match=ranges):
        load_after(tmp_path, first.reshape(shape), later.reshape(shape))
    load_after(tmp_path, first.reshape(shape), later.reshape(shape), check_range=False)


@pytest.mark.parametrize(("first", "later"), [(PIXELS / 64 - 2, PIXELS), (PIXELS / 255, PIXELS / 128 - 1)])
def test_centred_pictures_do_not_pass_for_raw_ones(tmp_path, first, later):
    with pytest.raises(ValueError, match="one scale"):
        load_after(tmp_path, first, later)


@pytest.mark.parametrize(
    ("first", "later"),
    [
        (PIXELS, PIXELS * 1.0),
        (PIXELS // 20, PIXELS),
        (PIXELS / 255, PIXELS / 9999),
        (PIXELS, PIXELS * 0),
        (PIXELS / 128 - 1, PIXELS - 128.0),
        ([[10, 47, 11], [9, 51, 12], [18, 78, 10], [26, 85, 12]], [[3545, 429, 69]] * 4),
        ([[0.01, 0.05, 0.01], [0.9, 0.3, 0.05]] * 2, [[120, 2, 0.1]] * 4),
    ],
)
def test_a_class_that_is_only_larger_or_darker_is_read(tmp_path, first, later):
    assert np.array_equal(load_after(tmp_path, first, later).train.inputs, later)


@pytest.mark.parametrize("limit", [1, 1e-5])
def test_an_npz_is_never_unpickled(tmp_path, limit):
    class LeavesATrace:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "trace"),)

    np.savez(tmp_path / "data.npz", x=PIXELS, y=np.array([LeavesATrace()] * 4))
    with pytest.raises(ValueError, match="never unpickled"):
        load(tmp_path / "data.npz", memory_limit_mb=limit)
    assert not (tmp_path / "trace").exists()
