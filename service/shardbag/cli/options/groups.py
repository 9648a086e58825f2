"""Lets commands share options: a parameter whose type is a dataclass stands for its fields."""

import inspect
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from functools import wraps
from typing import Any


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """The command as typer should see it, with one parameter for each field of each group."""
    groups: dict[str, Any] = {}
    own: list[inspect.Parameter] = []
    grouped: list[inspect.Parameter] = []
    for parameter in inspect.signature(command).parameters.values():
        if is_dataclass(parameter.annotation):
            groups[parameter.name] = group = parameter.annotation
            grouped += inspect.signature(group).parameters.values()  # type: ignore[arg-type]
        else:
            own.append(parameter)
    parameters = [each.replace(kind=inspect.Parameter.KEYWORD_ONLY) for each in own + grouped]

    @wraps(command)
    def flat(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = group(**{field.name: given.pop(field.name) for field in fields(group)})
        command(**given)

    flat.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    flat.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return flat


def as_arguments(*groups: Any) -> list[str]:
    """The flags that give these values to another process."""
    arguments = []
    for group in groups:
        for field in fields(group):
            flag, value = "--" + field.name.replace("_", "-"), getattr(group, field.name)
            if value is not None and value != field.default:
                arguments.append(flag if value is True else f"{flag}={value}")
    return arguments
