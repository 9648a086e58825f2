"""The rows of TorchRec's quantized collections. FBGEMM lays them out as shardbag stores them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardbag.base.errors import InvalidModel
from shardbag.checkpoints.quantized import Layout, as_stored
from shardbag.model.schema import Dtype
from shardbag.store.packing import unpack_rows

_DTYPES: dict[str, Dtype] = {"FP32": "fp32", "FP16": "fp16", "INT8": "int8", "INT4": "int4"}


@dataclass(frozen=True)
class QuantizedRows:
    """One table, as the `[rows, bytes]` view that its kernel reads."""

    table: str
    packed: Tensor
    layout: Layout

    def stored(self, ids: NDArray[Any]) -> NDArray[np.uint8]:
        """These rows' bytes, as a model directory has them."""
        if self.packed.is_meta:
            raise InvalidModel(f"table {self.table!r} is on the meta device, so it has no rows")
        rows = self.packed[torch.from_numpy(ids).to(self.packed.device)].cpu().numpy()
        return as_stored(self.table, self.layout, rows, ids)

    def values(self, ids: NDArray[Any]) -> NDArray[np.float32]:
        return unpack_rows(self.stored(ids), *self.layout)


def quantized_rows(module: Any) -> dict[str, QuantizedRows]:
    if module.output_dtype() not in (torch.float32, torch.float16, torch.bfloat16):
        raise InvalidModel(f"its outputs are {module.output_dtype()}, and only floats are served")
    rows = {}
    for configs, kernel in zip(module._key_to_tables.values(), module._emb_modules, strict=True):
        # Not the module's `weight` buffers: after `to()`, those are no longer what a lookup reads.
        views = kernel.split_embedding_weights(split_scale_shifts=False)
        for config, (packed, _) in zip(configs, views, strict=True):
            if (dtype := _DTYPES.get(config.data_type.name)) is None:
                raise InvalidModel(
                    f"table {config.name!r} is {config.data_type.name}, and only "
                    f"{', '.join(_DTYPES)} are served; export the float model"
                )
            layout = Layout(dtype, config.embedding_dim)
            rows[config.name] = QuantizedRows(config.name, packed, layout)
    return rows
