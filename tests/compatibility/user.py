"""What a user does. It runs on today's code and on the release, so it may use only what both have.

Results are plain data, since they cross from a process of one to a process of the other.
"""

import io
from contextlib import redirect_stdout
from functools import cache

import typer

import shardbag
from shardbag.cli.app import app

_clients = {}


def imported_from():
    return shardbag.__file__


@cache
def command_line():
    return typer.main.get_command(app)


def run(*arguments):
    """What a `shardbag` command prints. It runs in this process, which is far quicker."""
    with redirect_stdout(io.StringIO()) as printed:
        command_line().main([*map(str, arguments)], "shardbag", standalone_mode=False)
    return printed.getvalue()


def publish_update(path, update):
    return shardbag.publish_update(path, update)


def lookup(address, direct, request):
    """The answer, or the error's class and message."""
    try:
        pooled = _client(address, direct).lookup(**request)
    except shardbag.Error as error:
        return {"error": type(error).__name__, "message": str(error)}
    return {
        "version": pooled.version,
        "pooled": {key: pooled[key] for key in pooled.keys},
        "sequences": {key: (each.values, each.lengths) for key, each in pooled.sequences.items()},
        "missing": pooled.missing,
    }


def model(address, direct=False):
    """Every documented attribute of the served model."""
    served = _client(address, direct).model()
    own = "name version keys dims sequence_keys id_list_features id_score_list_features"
    table = "name num_embeddings embedding_dim feature_names pooling is_weighted dtype ids"
    return _attributes(served, own) | {
        "tables": [_attributes(each, table) for each in served.tables],
        "pieces": [_attributes(each, "table start stop shard") for each in served.pieces],
    }


def jagged_batch(arguments):
    """Every documented attribute of a `JaggedBatch`."""
    batch = shardbag.JaggedBatch(**arguments)
    names = "keys values lengths offsets weights batch_size batch_size_per_key inverse_indices"
    return _attributes(batch, names)


def close_clients():
    while _clients:
        _clients.popitem()[1].close()


def _client(address, direct):
    if (address, direct) not in _clients:
        _clients[address, direct] = shardbag.Client(address, 30, direct=direct)
    return _clients[address, direct]


def _attributes(owner, names):
    return {name: getattr(owner, name) for name in names.split()}
