"""Writes the pinned model directories.

Only the release runs this. The module paths in it are the release's, and must not follow a move.
"""

import json
from importlib import import_module
from unittest.mock import patch

from obstore.store import LocalStore

from tests.compatibility import user
from tests.compatibility.reference import CUT, EVERY_KIND, POSITIONS, ZCH, Reference


class _Writer:
    """Remembers the rows that each version must hold."""

    def __init__(self, path, tables, scratch):
        self.path, self.tables, self.scratch, self.versions = path, tables, scratch, []

    def run(self, command, *arguments):
        user.run(command, self.path, *arguments)

    def import_model(self):
        model, sample = Reference.random(self.tables, len(self.versions)), self.scratch / "s.json"
        sample.write_text(json.dumps({"features": {"cut": [[0, 1, 1, 1, 2]] * 40}}))
        user.run("import", *model.import_arguments(self.scratch), self.path, f"--requests={sample}")
        self.versions.append(model)

    def update(self):
        update, model = self.versions[-1].updated(len(self.versions))
        user.publish_update(self.path, update)
        self.versions.append(model)

    def compact(self):
        self.run("compact")
        self.versions.append(self.versions[-1])


def _imported(writer):
    writer.import_model()


def _pruned(writer):
    """2 is a pinned import, 4 a compaction, and 5 its update. A prune has taken 1 and 3."""
    writer.import_model()
    writer.import_model()
    writer.update()
    writer.compact()
    writer.update()
    writer.run("activate", 2)
    writer.run("prune", "--keep=1")


def _overtaken(writer):
    """Update 3 arrives during a compaction, so that 4 is behind, and 5 catches up."""
    compaction = import_module("shardbag.store.compact")
    fold = compaction._folded

    def fold_late(*arguments):
        writer.update()
        return fold(*arguments)

    writer.import_model()
    writer.update()
    with patch.object(compaction, "_folded", fold_late):
        writer.run("compact")
    writer.versions += writer.versions[1:3]


def _from_bucket(writer):
    """The S3 writer leaves its rows in `data/`. Its bucket is a local folder here."""
    store, writer.path = LocalStore(writer.path, mkdir=True), "s3://bucket/from-bucket"
    with patch("shardbag.store.bucket_files.S3Store", return_value=store):
        writer.import_model()
        writer.update()


# For each directory: how it is written, its tables, and the version that it serves.
DIRECTORIES = {
    "imported": (_imported, EVERY_KIND, 1),
    "pruned": (_pruned, [CUT, ZCH, POSITIONS], 2),
    "overtaken": (_overtaken, [CUT], 5),
    "from-bucket": (_from_bucket, [CUT, ZCH], 2),
}


def write(path, scratch):
    """Returns what the directory must serve, which is worked out without reading it."""
    steps, tables, served = DIRECTORIES[path.name]
    steps(writer := _Writer(path, tables, scratch))
    rows = {
        number: {name: values.tolist() for name, values in model.rows.items()}
        for number, model in enumerate(writer.versions, 1)
        if (path / f"{number}/manifest.json").exists()
    }
    return {"served": served, "tables": tables, "rows": rows}
