"""Moves a torch model's embedding tables to the service. TorchRec is used if the model uses it."""

from shardbag.torch.attaching import attach
from shardbag.torch.exporting import export
from shardbag.torch.publisher import Publisher
from shardbag.torch.remote_torchrec import RemoteEmbeddingBagCollection, RemoteEmbeddingCollection
from shardbag.torch.service import one_version

__all__ = [
    "Publisher",
    "RemoteEmbeddingBagCollection",
    "RemoteEmbeddingCollection",
    "attach",
    "export",
    "one_version",
]
