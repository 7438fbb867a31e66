import os

import numpy as np
import pytest
from PIL import Image

from avalanche_nice.data.settings import DataSettings
from avalanche_nice.data.sources import load_source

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
    train = load(tmp_path).train
    assert train.inputs.shape == (4, 3, 8, 8)
    assert train.inputs[:, :, 4, 4].tolist() == [[10, 20, 30], [77] * 3, [255] * 3, [128] * 3]
    assert train.labels.tolist() == ["cat", "cat", "dog", "dog"]


def test_a_photo_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 3  # Upside down.
    save(tmp_path / "a/1.png", Image.fromarray(np.array([[1, 2], [3, 4]], np.uint8)), exif=exif)
    assert load(tmp_path).train.inputs.tolist() == [[[[4, 3], [2, 1]]]]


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
        ({"x": np.zeros((4, 3, 3, 3)), "y": LABELS}, "data.layout"),
        ({"x_train": PIXELS, "y_train": LABELS, "x_test": PIXELS / 255, "y_test": LABELS}, "float64"),
    ],
)
def test_a_bad_npz_names_the_cause(tmp_path, arrays, message):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(ValueError, match=message):
        load(tmp_path / "data.npz")


@pytest.mark.parametrize("limit", [1, 1e-5])
def test_an_npz_is_never_unpickled(tmp_path, limit):
    class LeavesATrace:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "trace"),)

    np.savez(tmp_path / "data.npz", x=PIXELS, y=np.array([LeavesATrace()] * 4))
    with pytest.raises(ValueError, match="never unpickled"):
        load(tmp_path / "data.npz", memory_limit_mb=limit)
    assert not (tmp_path / "trace").exists()
