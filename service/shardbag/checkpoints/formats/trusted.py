"""Loads a pickle that the user trusts. This runs whatever code the file names."""

import tempfile
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from shardbag.base.errors import InvalidModel
from shardbag.checkpoints.tensors import SourceFile


def as_state_dict(path: Path) -> SourceFile:
    """A temporary file with only the tensors, which is then read like any other."""
    copy = tempfile.NamedTemporaryFile(prefix="shardbag-")  # noqa: SIM115
    try:
        with warnings.catch_warnings(action="ignore"):
            saved = torch.load(path, "cpu", weights_only=False, mmap=zipfile.is_zipfile(path))
            torch.save(_tensors_of(saved), copy)
        copy.flush()
    except InvalidModel as error:
        raise InvalidModel(f"{path}: {error}") from None
    except Exception as error:  # The file's code can raise anything.
        reason = str(error).partition("\n")[0]
        hint = "; the model's code must be on PYTHONPATH" if isinstance(error, ImportError) else ""
        raise InvalidModel(f"cannot load {path}: {type(error).__name__}: {reason}{hint}") from error
    return SourceFile(path, copy)


def _tensors_of(value: Any) -> Any:
    if isinstance(value, nn.Module):
        _refuse_lost_settings(value)
        value = value.state_dict()
    if isinstance(value, Mapping):
        return {str(key): _tensors_of(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_tensors_of(item) for item in value]
    if isinstance(value, np.ndarray):  # The reader only has to see that an array was here.
        return np.empty(0)
    # An integer may be a count of ranks.
    return value if isinstance(value, torch.Tensor) or type(value) is int else None


def _refuse_lost_settings(model: nn.Module) -> None:
    """These change a module's results, and its state dict would lose them."""
    for name, module in model.named_modules():
        settings = ["_input_hash_func"]
        settings += ["max_norm"] if isinstance(module, nn.Embedding | nn.EmbeddingBag) else []
        # A plain Embedding returns its padding row as it is stored.
        settings += ["padding_idx"] if isinstance(module, nn.EmbeddingBag) else []
        for setting in settings:
            if getattr(module, setting, None) is not None:
                raise InvalidModel(
                    f"module {name!r} has {setting.lstrip('_')} set, which would not be applied"
                )
