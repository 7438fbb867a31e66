"""The ranges of the baselines' settings, and a decorator that holds a constructor to them."""

from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any, TypeVar, cast

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError

Constructor = TypeVar("Constructor", bound=Callable[..., None])

# pydantic would read True as 1.
_NO_BOOL = BeforeValidator(lambda value: None if isinstance(value, bool) else value)

Count = Annotated[int, Field(ge=1), _NO_BOOL]
Several = Annotated[int, Field(ge=2), _NO_BOOL]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]

_KINDS: list[Any] = [int, float, bool, Count, Several, NonNegative, Positive]
_CHECKED = [*_KINDS, *(kind | None for kind in _KINDS)]


def checked_setting(name: str, value: Any, annotation: Any) -> Any:
    """The value as its annotation wants it, if that names a number or a switch; otherwise as it is."""
    if annotation not in _CHECKED:
        return value
    try:
        return TypeAdapter(annotation).validate_python(value)
    except ValidationError as error:
        raise ValueError(f"{name}={value!r}: {error.errors()[0]['msg']}.") from None


def checks_settings(constructor: Constructor) -> Constructor:
    """Pass each keyword through `checked_setting` first."""

    @wraps(constructor)
    def checking(*args: Any, **settings: Any) -> None:
        kinds = constructor.__annotations__
        checked = {name: checked_setting(name, value, kinds.get(name)) for name, value in settings.items()}
        constructor(*args, **checked)

    return cast(Constructor, checking)
