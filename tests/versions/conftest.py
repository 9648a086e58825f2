import pytest

from tests.support.versions import History


@pytest.fixture
def history(tmp_path):
    return History(tmp_path / "model")
