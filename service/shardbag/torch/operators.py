"""What one call of an ATen operator does beside giving its result."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves


def written_tensors(operator: Any, arguments: Any, options: dict[str, Any]) -> list[Tensor]:
    given = _by_name(operator, arguments, options)
    written = [given[each.name] for each in operator._schema.arguments if each.is_write]
    return [each for each in tree_leaves(written) if isinstance(each, Tensor)]


def draws_random_numbers(operator: Any, arguments: Any, options: dict[str, Any]) -> bool:
    """Dropout and attention are marked as random even when their dropout is off."""
    if torch.Tag.nondeterministic_seeded not in getattr(operator, "tags", ()):
        return False
    given = _by_name(operator, arguments, options)
    return given.get("train") is not False and given.get("dropout_p") != 0


def _by_name(operator: Any, arguments: Any, options: dict[str, Any]) -> dict[str, Any]:
    defaults = {each.name: each.default_value for each in operator._schema.arguments}
    return defaults | dict(zip(defaults, arguments, strict=False)) | options
