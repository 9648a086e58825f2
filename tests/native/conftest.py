import importlib.util
import os
from types import SimpleNamespace

import pytest

from shardbag.native import twin_bags, twin_keys, twin_places, twin_rows


@pytest.fixture(scope="module", params=["compiled", "numpy"])
def native(request):
    if request.param == "numpy":
        return SimpleNamespace(
            **vars(twin_rows) | vars(twin_bags) | vars(twin_keys) | vars(twin_places)
        )
    if path := os.environ.get("SHARDBAG_TEST_NATIVE"):
        spec = importlib.util.spec_from_file_location("_compiled", path)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module
    return pytest.importorskip("shardbag.native._compiled", reason="run service/hatch_build.py")
