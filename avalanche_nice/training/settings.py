"""The ranges of the methods' settings, and a decorator that holds a constructor to them."""

from collections.abc import Callable, Mapping
from functools import wraps
from typing import Annotated, Any, TypeVar, cast

from pydantic import BeforeValidator, Field, JsonValue, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

Constructor = TypeVar("Constructor", bound=Callable[..., None])

# pydantic would read True as 1.
_NO_BOOL = BeforeValidator(lambda value: None if isinstance(value, bool) else value)

Whole = Annotated[int, Field(ge=0), _NO_BOOL]
Count = Annotated[int, Field(ge=1), _NO_BOOL]
Several = Annotated[int, Field(ge=2), _NO_BOOL]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


def as_section(value: Any) -> Any:
    """A bare name stands for a section with only that `name`."""
    return {"name": value} if isinstance(value, str) else value


def _as_list(value: Any) -> Any:
    return [] if value is None else value if isinstance(value, list | tuple) else [value]


# Something by name, with its arguments beside `name`, in plain values that a file can carry.
Named = Annotated[dict[str, JsonValue], BeforeValidator(as_section)]
SeveralNamed = Annotated[list[Named], BeforeValidator(_as_list)]

_KINDS: list[Any] = [int, float, bool, Count, Several, NonNegative, Positive]
_CHECKED = [*_KINDS, *(kind | None for kind in _KINDS)]


def name_and_arguments(key: str, value: Any) -> tuple[str, dict[str, Any]]:
    section = as_section(value)
    if not isinstance(section, Mapping) or not isinstance(section.get("name"), str):
        raise ValueError(
            f"{key}: cannot read {value!r:.80}; give a name, or {{name: NAME, ARGUMENT: VALUE}}."
        )
    return section["name"], {argument: each for argument, each in section.items() if argument != "name"}


def checked_setting(name: str, value: Any, annotation: Any) -> Any:
    """The value as its annotation wants it, if that names a number or a switch; otherwise as it is."""
    return validated_setting(name, value, annotation) if annotation in _CHECKED else value


def validated_setting(name: str, value: Any, annotation: Any) -> Any:
    """The value as its annotation wants it. An error gives the annotation's description, if it has one."""
    try:
        return TypeAdapter(annotation).validate_python(value)
    except ValidationError as error:
        # Each member of a union objects; the one that the value was meant for has looked deepest into it.
        problem = max(error.errors(), key=lambda each: len(each["loc"]))["msg"]
        meaning = FieldInfo.from_annotation(annotation).description
        raise ValueError(f"{name}={value!r}: {problem}." + (f" Give {meaning}." if meaning else "")) from None


def checks_settings(constructor: Constructor) -> Constructor:
    """Pass each keyword through `checked_setting` first."""

    @wraps(constructor)
    def checking(*args: Any, **settings: Any) -> None:
        kinds = constructor.__annotations__
        checked = {name: checked_setting(name, value, kinds.get(name)) for name, value in settings.items()}
        constructor(*args, **checked)

    return cast(Constructor, checking)
