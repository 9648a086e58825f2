from contextlib import ExitStack

import pytest

from tests.support.models import mixed_model


@pytest.fixture(scope="session")
def reference():
    return mixed_model()


@pytest.fixture(scope="session")
def model_dir(reference, tmp_path_factory):
    return reference.write(tmp_path_factory.mktemp("models") / "ctr")


@pytest.fixture
def keep():
    """Enters a process or a client, and leaves it when the test ends."""
    with ExitStack() as stack:
        yield stack.enter_context
