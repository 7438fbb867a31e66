import pytest
from torch import nn

from avalanche_nice.experiments.config.files import load_config, shipped_configs
from avalanche_nice.experiments.config.methods import STRATEGIES, build_strategy, keywords_of, method_settings
from avalanche_nice.experiments.config.plain_yaml import parse_yaml
from avalanche_nice.experiments.config.schema import Training
from avalanche_nice.strategies.internals import criterion_of

# Batch size and learning rate in the supplement's Tables 1 and 2, by data set in the paper's order.
DATASETS = ["mnist", "fashion", "emnist", "cifar10", "cifar100", "tiny-imagenet"]
NICE = [(32, 0.01), (32, 0.005), (32, 0.005), (32, 0.01), (32, 0.005), (64, 0.01)]
TABLES = {
    "joint": [(128, 0.01)] * 3 + [(32, 0.01), (32, 0.005), (128, 0.01)],
    "nice-logistic": NICE,
    "icarl": [(64, 0.01), (32, 0.01), (32, 0.01), (32, 0.005), (32, 0.01), (32, 0.01)],
    "tamil": [(32, 0.005), (32, 0.005), (64, 0.005), (32, 0.03), (32, 0.03), (64, 0.001)],
    "xder": [(128, 0.005), (128, 0.001), (128, 0.001), (64, 0.005), (32, 0.001), (32, 0.001)],
    "der": [(32, 0.005), (128, 0.001), (32, 0.001), (64, 0.005), (32, 0.001), (32, 0.001)],
    "gdumb": [(32, 0.05)] * 4 + [(32, 0.01)] * 2,
    "er": [(32, 0.005), (128, 0.001), (128, 0.001), (32, 0.01), (32, 0.001), (32, 0.001)],
    "fdr": [(32, 0.01), (64, 0.001), (32, 0.001), (32, 0.005), (32, 0.001), (32, 0.001)],
    "naive": [(128, 0.01)] * 6,
}
EPOCHS, GDUMB_EPOCHS = [25, 25, 25, 50, 75, 100], [500, 500, 500, 500, 1000, 3000]


@pytest.mark.parametrize("column", range(6), ids=DATASETS)
def test_the_papers_configs_hold_tables_1_and_2(column):
    config = load_config(f"nice/{DATASETS[column]}")
    for method, row in TABLES.items():
        _, training, keywords = method_settings(config, method)
        assert (training.batch_size, training.lr) == row[column], method
        assert training.epochs == (GDUMB_EPOCHS if method == "gdumb" else EPOCHS)[column]
        assert keywords.get("cutmix_alpha") == (1.0 if method == "gdumb" and column > 2 else None)
    assert method_settings(config, "nice-logistic")[2]["detector"] == "logistic"


@pytest.mark.parametrize("name", shipped_configs())
def test_every_shipped_config_names_settings_that_its_methods_take(name):
    config = load_config(name, ["data.source=digits"])
    assert all(
        method_settings(config, method)[1].epochs > 0 for method in {*config.methods, *config.settings}
    )


def test_a_later_shared_key_replaces_each_methods_own():
    config = load_config("nice/mnist", ["settings.der.lr=0.5", "lr=1e-3"])
    assert [method_settings(config, method)[1].lr for method in ("nice", "er", "der")] == [0.001, 0.001, 0.5]


def test_shared_epochs_leave_gdumbs_passes_over_its_memory_alone():
    config = load_config("nice/cifar100", ["epochs=2"])
    assert [method_settings(config, method)[1].epochs for method in ("er", "gdumb")] == [2, 1000]


def test_shared_epochs_leave_a_variant_of_gdumb_alone(tmp_path):
    (tmp_path / "own.yaml").write_text("extends: quickstart\nsettings: {brief: {based_on: gdumb, epochs: 5}}")
    assert method_settings(load_config(tmp_path / "own.yaml", ["epochs=1"]), "brief")[1].epochs == 5


def test_set_reaches_a_method_with_dots_in_its_name():
    config = load_config("quickstart", ["settings.avalanche.training:Replay.mem_size=20"])
    assert method_settings(config, "avalanche.training:Replay")[2] == {"mem_size": 20}


@pytest.mark.parametrize(
    ("overrides", "paper"),
    [
        (["data.source=mnist", "data.root=here"], "mnist"),
        (["data.source=fashion"], None),
        (["data.source=own.npz"], None),
        (["paper=mnist", "data.source=copy.npz"], "mnist"),
    ],
)
def test_other_data_does_not_inherit_the_papers_figures(overrides, paper):
    assert load_config("nice/mnist", overrides).paper == paper


def test_a_variant_starts_from_its_base_method():
    config = load_config("nice/mnist", ["settings.slow.based_on=tamil", "settings.slow.lr=1e-4"])
    strategy, training, keywords = method_settings(config, "slow")
    assert (strategy, training.lr, training.batch_size, keywords["code_dim"]) == ("tamil", 1e-4, 32, 8)


def test_paths_are_relative_to_the_file_that_names_them(tmp_path):
    (tmp_path / "own.yaml").write_text(
        "extends: quickstart\ndata: {source: data/x.csv}\nseeds: 3\nmodel: mlp\n"
    )
    config = load_config(tmp_path / "own.yaml")
    assert (config.data.source, config.seeds, config.model.name) == (str(tmp_path / "data/x.csv"), [3], "mlp")


def test_yaml_values_read_as_people_mean_them():
    text = "[1e-3, 1E+2, .5, 1_000, 010, 1:30, 2024-01-02, true, null]"
    assert parse_yaml(text, "") == [0.001, 100, 0.5, 1000, "010", "1:30", "2024-01-02", True, None]
    assert parse_yaml("a: é\r\n".encode("utf-16"), "") == {"a": "é"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epoch: 3", "unknown key 'epoch'; did you mean 'epochs'"),
        ("data: {episode: 3}", "unknown key 'data.episode'; did you mean 'episodes'"),
        ("lr: 0,01", "lr='0,01'"),
        ("epochs: yes", "epochs=True"),
        ("epochs: 0", "epochs=0"),
        ("lr: 0.1\nlr: 0.2", "line 3: key 'lr' appears twice"),
        ("data:\n\tsource: x", "indent with spaces"),
        ("lr: !!python/object/apply:math.sqrt [4]", "could not determine a constructor"),
        ("a: &a [*a]", "aliases expand"),
        ("a: " + "[" * 5000, "nested more than"),
        ("#" * 300_000, "larger than"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_config_names_the_cause(tmp_path, text, message):
    (tmp_path / "bad.yaml").write_text(f"extends: quickstart\n{text}\n")
    with pytest.raises(ValueError, match=message):
        load_config(tmp_path / "bad.yaml")


def test_a_config_cannot_extend_itself(tmp_path):
    (tmp_path / "loop.yaml").write_text("extends: loop.yaml")
    with pytest.raises(ValueError, match="extends itself"):
        load_config(tmp_path / "loop.yaml")


@pytest.mark.parametrize("method", STRATEGIES)
def test_label_smoothing_reaches_the_loss_or_is_refused(method):
    keywords = dict.fromkeys(keywords_of(method).keys() & {"mem_size", "n_experiences"}, 2)
    arguments = (
        method,
        Training(label_smoothing=0.2),
        keywords,
        nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)),
    )
    if method == "icarl":
        with pytest.raises(ValueError, match="a loss of its own"):
            build_strategy(*arguments)
    else:
        assert criterion_of(build_strategy(*arguments)).label_smoothing == 0.2
