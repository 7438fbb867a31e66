"""The `data` section of a config."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    PositiveFloat,
    PositiveInt,
    Tag,
)

from avalanche_nice.data.tables.kinds import DateOrder

# Where the data lies and how it is held change no result.
LOCATION_KEYS = {"source", "test", "root", "memory_limit_mb"}


def _not_boolean(name: Any) -> Any:
    if isinstance(name, bool):
        raise ValueError("YAML reads yes, no, on, off, true and false as booleans; put the name in quotes")
    return name


ColumnName = Annotated[str, BeforeValidator(_not_boolean)]
Episodes = Annotated[
    Annotated[PositiveInt, Tag("count")]
    | Annotated[list[Annotated[list[str], Field(min_length=1)]], Field(min_length=1), Tag("lists")],
    Discriminator(lambda value: "lists" if isinstance(value, list) else "count"),
]


class DataSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False)

    source: str
    test: str | None = None
    root: str | None = None
    options: dict[str, Any] = {}
    memory_limit_mb: PositiveFloat = 2048

    episodes: Episodes | None = None
    class_order: Literal["fixed", "shuffled", "shuffled-episodes"] = "fixed"
    test_fraction: float = Field(default=0.2, gt=0, lt=1)
    validation_fraction: float = Field(default=0, ge=0, lt=1)
    train_per_class: PositiveInt | None = None
    train_per_episode: PositiveInt | None = None
    test_per_class: PositiveInt | None = None
    normalize: Literal["standard", "unit", "none"] = "standard"
    backbone: str | None = None

    image_size: PositiveInt | tuple[PositiveInt, PositiveInt] | None = None
    layout: Literal["auto", "channels-first", "channels-last"] = "auto"
    label_column: ColumnName | None = None
    ignore_columns: list[ColumnName] = []
    text_columns: list[ColumnName] = []
    date_order: DateOrder | None = None
    separator: Annotated[str, Field(min_length=1, max_length=1)] | None = None
    decimal: Literal[".", ","] | None = None
    encoding: str = "utf-8-sig"
    # It lifts a refusal for one command and changes no result, so it is never stored.
    check_range: bool = Field(default=True, exclude=True)
    # Where the backbone computes. The commands set it from --device.
    device: str = Field(default="cpu", exclude=True)
    # The folder that keeps a backbone's vectors for other processes and later commands.
    cache: str | None = Field(default=None, exclude=True)

    @property
    def has_backbone(self) -> bool:
        return self.backbone not in (None, "none")

    def without_paths(self) -> "DataSettings":
        """For a file that goes to other people: the data's names, and not where it lay."""
        options = {
            key: Path(value).name if key == "weights" and value else value
            for key, value in self.options.items()
        }
        names = {"source": Path(self.source).name, "test": self.test and Path(self.test).name}
        if self.backbone and Path(self.backbone).is_absolute():
            names["backbone"] = Path(self.backbone).name
        return self.model_copy(update=names | {"root": None, "options": options})

    @property
    def memory_limit(self) -> int:
        return int(self.memory_limit_mb * 2**20)
