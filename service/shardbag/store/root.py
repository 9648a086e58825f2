"""A root: a folder, or a prefix in a bucket, whose subfolders are model directories."""

from pathlib import Path

from shardbag.base.errors import InvalidModel
from shardbag.store.backends.failures import skip_unusable
from shardbag.store.backends.interface import open_files
from shardbag.store.backends.retries import polling
from shardbag.store.directory import MANIFEST, ModelDirectory


class Root:
    """Names the subfolders. One is a model as soon as it has a version's folder."""

    def __init__(
        self, path: str | Path, cache_dir: str | Path | None = None, cache_volume: bool = False
    ) -> None:
        self._files, self._cache = open_files(path, cache_dir), (cache_dir, cache_volume)

    def __str__(self) -> str:
        return self._files.describe()

    @polling()
    def names(self) -> list[str]:
        """A root that has gone is an error, and not an empty one."""
        return self._names()

    def _names(self) -> list[str]:
        return sorted(
            name
            for name in self._files.folders()
            if not name.startswith(".") and name != "lost+found" and name.isprintable()
        )

    def directory(self, name: str) -> ModelDirectory:
        return ModelDirectory(self._files.describe(name), *self._cache)

    def check(self) -> None:
        """Refuse what cannot be listed, or is one model's directory."""
        names = self._names()
        versions = [n for n in names if n.isdecimal() and self._files.exists(f"{n}/{MANIFEST}")]
        # One import into the root itself, by mistake, must not stop the models beside it.
        if versions and not any(map(self._has_versions, names)):
            raise InvalidModel(
                f"{self} is a model directory, not a root of models; give the folder above "
                "it, or leave --root out"
            )

    def _has_versions(self, name: str) -> bool:
        with skip_unusable():
            return bool(self.directory(name).versions())
        return False
