import pytest

from avalanche_nice.training.files import WriteError, check_writable, new_path


def test_files_that_belong_together_stay_together_if_one_name_is_taken(tmp_path):
    (tmp_path / "model.onnx.data").write_text("mine")
    with pytest.raises(FileExistsError, match="model-1"), new_path(tmp_path / "model.onnx") as draft:
        draft.write_text("graph")
        draft.with_name("model.onnx.data").write_text("weights")
    found = {str(path.relative_to(tmp_path)): path.read_text() for path in tmp_path.rglob("*.*")}
    assert found == {
        "model.onnx.data": "mine",
        "model-1/model.onnx": "graph",
        "model-1/model.onnx.data": "weights",
    }


def test_checking_a_folder_does_not_make_it(tmp_path):
    check_writable(tmp_path / "a" / "b")
    assert not any(tmp_path.iterdir())
    (tmp_path / "a").touch()
    with pytest.raises(WriteError, match="Not a directory"):
        check_writable(tmp_path / "a" / "b")
