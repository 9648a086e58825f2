from typing import get_args

import pytest

from shardbag.transport.streams.interface import Transport


@pytest.fixture(params=get_args(Transport))
def transport(request):
    return request.param


@pytest.fixture(autouse=True)
def no_proxy_variables(monkeypatch):
    for name in ("grpc_proxy", "https_proxy", "http_proxy", "no_grpc_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
