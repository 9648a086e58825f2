"""Runs the `shardbag` command, and ends it with one message whatever goes wrong."""

import os
import sys
import threading
from contextlib import suppress

from shardbag.base.errors import Error


def main() -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # Its failures reach us as errors anyway.
    _drop_service_links()
    try:
        from shardbag.cli.app import app  # Here, so that Ctrl-C during the imports is caught too.

        app(prog_name="shardbag")
    except Error as error:
        _report(error)
        _exit(1)
    except KeyboardInterrupt:
        _exit(130)
    except SystemExit as ending:
        _exit(ending.code if isinstance(ending.code, int) else int(ending.code is not None))


def _report(error: Error) -> None:
    from shardbag.process.children import Parent

    if (parent := Parent.find()) is None:
        print(f"error: {error}", file=sys.stderr)
    else:
        parent.tell(error=str(error))  # It prints one error, however many children have it.


def _drop_service_links() -> None:
    """For a Service named shardbag, Kubernetes gives every pod SHARDBAG_PORT=tcp://IP:PORT."""
    for name, value in list(os.environ.items()):
        if name.startswith("SHARDBAG_") and value.startswith(("tcp://", "udp://", "sctp://")):
            del os.environ[name]


def _exit(code: int) -> None:
    if threading.active_count() == 1:
        sys.exit(code)
    # Python would wait for its threads, and one may be minutes from done with a model's rows.
    with suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(code)
