"""Moves a torch model's embedding tables to the service. TorchRec is used if the model uses it."""

from shardbag.torch.attaching import attach
from shardbag.torch.exporting import export
from shardbag.torch.publishing.publisher import Publisher
from shardbag.torch.remote.service import one_version
from shardbag.torch.remote.torchrec import RemoteEmbeddingBagCollection, RemoteEmbeddingCollection
from shardbag.torch.splitting.halves import split

__all__ = [
    "Publisher",
    "RemoteEmbeddingBagCollection",
    "RemoteEmbeddingCollection",
    "attach",
    "export",
    "one_version",
    "split",
]
