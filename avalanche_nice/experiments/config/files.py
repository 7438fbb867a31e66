"""Finding a config, and laying it over those it extends and under the command line's changes."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from avalanche_nice.data.standard.readers import READERS
from avalanche_nice.experiments.config.plain_yaml import MOST_BYTES, parse_yaml
from avalanche_nice.experiments.config.schema import Config, Training, suggestion, validated
from avalanche_nice.training.settings import as_section

_PACKAGE = Path(__file__).parents[2]
# A wheel holds configs/ inside the package; a checkout holds it beside the package.
SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def load_config(name: str | Path, overrides: Sequence[str] = (), changes: Mapping[str, Any] = {}) -> Config:
    """A YAML file or a shipped config, then `changes` (a nested mapping), then `KEY=VALUE` overrides."""
    values = _read(_find(str(name), Path()), ())
    values = _laid_over(values, _with_absolute_paths(dict(changes), Path()))
    # These keys go last, so that their place on the command line does not let another key undo them.
    for override in sorted(overrides, key=lambda text: text.startswith(("settings.", "paper"))):
        values = _laid_over(values, _with_absolute_paths(parse_override(override), Path()))
    return validated(Config, values, f"Config {name}")


def parse_override(text: str) -> dict[str, Any]:
    """`a.b=1` as {"a": {"b": 1}}."""
    key, equals, value = text.partition("=")
    if not equals or not all(key.strip().split(".")):
        raise ValueError(f"Cannot read the setting {text!r}; write KEY=VALUE, such as data.episodes=5.")
    # As YAML, a lone comma or bar would be punctuation.
    return nested(
        key.strip(), value if value in (",", "|", "\t") else parse_yaml(value, f"the setting {text!r}")
    )


def nested(key: str, value: Any) -> dict[str, Any]:
    # The dots in a method called package.module:Class are part of its name.
    for part in reversed(re.findall(r"(?<=^settings\.)[\w.]+:\w+|[^.]+", key)):
        value = {part: value}
    return value


def merged(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    result = dict(below)
    for key, value in above.items():
        old = below.get(key)
        if key in ("scheduler", "stream"):
            old, value = as_section(old), as_section(value)
            names = [each["name"] for each in (old, value) if isinstance(each, dict) and "name" in each]
            # The arguments of one mean nothing to another.
            old = old if names[:1] == names[-1:] else None
        result[key] = merged(old, value) if isinstance(value, dict) and isinstance(old, dict) else value
    return result


def shipped_configs() -> list[str]:
    paths = (path.relative_to(SHIPPED).with_suffix("") for path in SHIPPED.rglob("*.yaml"))
    return sorted(path.as_posix() for path in paths if not path.name.startswith("_"))


def _find(name: str, folder: Path) -> Path:
    for path in (folder / Path(name).expanduser(), SHIPPED / f"{name.removesuffix('.yaml')}.yaml"):
        if path.is_file():
            return path.resolve()
    raise FileNotFoundError(
        f"Config {name} is neither a file nor a shipped config; {suggestion(name, shipped_configs())}"
    )


def _read(path: Path, extended_by: tuple[Path, ...]) -> dict[str, Any]:
    if path in extended_by:
        raise ValueError(f"Config {path} extends itself.")
    with path.open("rb") as file:
        values = parse_yaml(file.read(MOST_BYTES + 1), str(path))
    if not isinstance(values, dict):
        raise ValueError(f"Config {path} must hold `key: value` lines.")
    parent = values.pop("extends", None)
    below = _read(_find(str(parent), path.parent), (*extended_by, path)) if parent else {}
    return _laid_over(below, _with_absolute_paths(values, path.parent))


def _laid_over(below: dict[str, Any], above: dict[str, Any]) -> dict[str, Any]:
    """A shared key such as `lr` also replaces the methods' own values in the layers below."""
    if isinstance(above.get("model"), str):
        above = {**above, "model": {"name": above["model"]}}
    below = dict(below)
    shared = above.keys() & Training.model_fields.keys()
    if isinstance(below.get("settings"), dict):
        below["settings"] = {
            method: _without_shared(method, below["settings"], shared) if isinstance(own, dict) else own
            for method, own in below["settings"].items()
        }
    # The paper's figures belong to the data that they were named with.
    if _source_of(above) not in (None, _source_of(below), below.get("paper")):
        below.pop("paper", None)
    old, new = below.get("model"), above.get("model")
    # One model's keywords mean nothing to another.
    if (
        isinstance(old, dict)
        and isinstance(new, dict)
        and new.get("name", old.get("name")) != old.get("name")
    ):
        below["model"] = {key: old[key] for key in ("outputs", "init") if key in old}
    return merged(below, above)


def lineage(method: str, settings: Mapping[str, Any]) -> list[str]:
    """The method, the one that it is `based_on`, and so on; the last is a strategy's name."""
    names = [method]
    while isinstance(own := settings.get(names[-1]), dict) and str(own.get("based_on", method)) not in names:
        names.append(str(own["based_on"]))
    return names


def _without_shared(method: str, settings: dict[str, Any], shared: set[str]) -> dict[str, Any]:
    # GDumb's epochs are passes over its small memory, so the shared `epochs` is not meant for it.
    replaced = shared - {"epochs"} if lineage(method, settings)[-1] == "gdumb" else shared
    return {key: value for key, value in settings[method].items() if key not in replaced}


def _source_of(values: dict[str, Any]) -> Any:
    return values["data"].get("source") if isinstance(values.get("data"), dict) else None


def _with_absolute_paths(values: dict[str, Any], folder: Path) -> dict[str, Any]:
    data = values.get("data")
    if not isinstance(data, dict):
        return values
    paths = {
        key: str((folder / Path(data[key]).expanduser()).resolve())
        for key in ("source", "test", "root", "cache")
        if isinstance(data.get(key), str) and not (key == "source" and data[key] in READERS)
    }
    if isinstance(name := data.get("backbone"), str) and (own := folder / Path(name).expanduser()).is_dir():
        paths["backbone"] = str(own.resolve())
    return {**values, "data": {**data, **paths}}
