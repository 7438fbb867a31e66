import pytest

from avalanche_nice.data.folders import list_folder


@pytest.fixture
def listing(tmp_path):
    root = tmp_path / "photos"

    def list_these(folders, expected=(), is_later=False):
        for folder in folders.split():
            (root / folder).mkdir(parents=True, exist_ok=True)
            (root / folder / "1.png").touch()
        listings, notes = list_folder(root, expected, is_later)
        return {each.name: " ".join(each.labels) for each in listings}, "".join(notes)

    return list_these


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("training", "testing"),
        ("Training", "Validation"),
        ("train_set", "test_set"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("train", "testing"),
        ("train", "eval"),
        ("archive/TrainData", "archive/val2017"),
    ],
)
def test_splits_are_found_under_their_usual_names(listing, train, test):
    found = listing(f"{train}/a {train}/b {test}/a {test}/b")
    assert found == ({f"photos/{train}": "a b", f"photos/{test}": "a b"}, "")


@pytest.mark.parametrize(
    ("folders", "unused"),
    [("test/a val/a val/b", "2 in photos/val"), ("test", "1 in photos/test"), ("more/a", "1 in photos/more")],
)
def test_what_lies_beside_the_splits_is_named_as_unused(listing, folders, unused):
    splits, note = listing(f"train/a train/b {folders}")
    assert splits["photos/train"] == "a b"
    assert note.endswith(f": {unused}")


@pytest.mark.parametrize(
    ("folders", "options", "classes"),
    [
        ("car train", {}, "car train"),
        ("car test train", {}, "car test train"),
        ("wrapper/a wrapper/b", {}, "a b"),
        ("cat/images dog/images", {}, "cat dog"),
        ("cat/day cat/night dog/day dog/night", {"expected": ["cat", "dog"]}, "cat cat dog dog"),
        ("car train/steam", {"expected": ["car", "train"]}, "car train"),
        ("fox/day fox/night", {"expected": ["fox"], "is_later": True}, "fox fox"),
        ("wrapper/a wrapper/b", {"expected": ["a"], "is_later": True}, "a b"),
    ],
)
def test_classes_are_the_folders_that_the_user_meant(listing, folders, options, classes):
    assert [*listing(folders, **options)[0].values()] == [classes]


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        ("monday/a monday/b friday/a friday/b", r"the same subfolders \(a, b\)"),
        ("cat/train cat/test dog/train dog/test", "the same subfolders"),
        ("val/a test/a", "the same subfolders"),
        ("train test", "no class folders"),
        ("train/steam car", "may be the training split, or a class like 'car'"),
        ("train1/a train2/a", "look like the training split"),
    ],
)
def test_an_unclear_layout_is_refused(listing, folders, message):
    with pytest.raises(ValueError, match=message):
        listing(folders)


def test_one_new_folder_with_subfolders_may_be_a_class_or_a_wrapper(listing):
    with pytest.raises(ValueError, match="may be one class"):
        listing("fox/day fox/night", ["cat"], is_later=True)


def test_links_lead_to_each_image_once(listing, tmp_path):
    listing("b c ../elsewhere")
    links = {
        "b/up": "..",
        "b/self": ".",
        "b/top": "../..",
        "a": "c",
        "d": "../elsewhere",
        "d/back": "../photos",
    }
    for link, target in links.items():
        (tmp_path / "photos" / link).symlink_to(target)
    assert listing("")[0] == {"photos": "b c d"}
