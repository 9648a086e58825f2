"""The gRPC API, as callers without shardbag's client use it."""

import subprocess
from pathlib import Path

import grpc
import numpy as np
import pytest
from google.protobuf import descriptor_pool
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from tests.support.cluster import ROOT, Cluster, free_port, router
from tests.support.documented import DOCUMENTED, code_blocks

GENERATOR = ROOT / ".venv/protoc/bin/python"
needs_generator = pytest.mark.skipif(not GENERATOR.exists(), reason="`make test` installs protoc")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    model = DOCUMENTED.write(tmp_path_factory.mktemp("models") / "ctr")
    with Cluster(model, 2, router_arguments=["--max-batch-size=1000000"]) as running:
        yield running


@pytest.fixture(scope="module")
def run_stranger(cluster, tmp_path_factory):
    """Runs Python that has gRPC, NumPy and a stub made as the manual says, and no shardbag."""
    folder = tmp_path_factory.mktemp("stranger")
    (folder / "protos").symlink_to(ROOT / "protos")
    generate = code_blocks("grpc.md", "sh")[0].splitlines()[-1].removeprefix("python")
    subprocess.run(["sh", "-c", f'"$0"{generate}', GENERATOR], cwd=folder, check=True)
    for package in Path(np.__file__).parents[1].glob("numpy*"):
        (folder / package.name).symlink_to(package)

    def run(code):
        command = [GENERATOR, "-E", "-c", code.replace("127.0.0.1:50051", cluster.address)]
        return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=100)

    assert "ModuleNotFoundError" in run("import shardbag.client").stderr
    return run


@needs_generator
def test_the_manuals_stub_makes_a_lookup(run_stranger):
    (code,) = code_blocks("grpc.md", "python")
    done = run_stranger(code)
    expected = "['user', 'history'] [[8.0, 8.0, 4.5, 4.5], [10.0, 10.0, 0.0, 0.0]]\n"
    assert done.stdout == expected, done.stderr


@needs_generator
def test_a_reply_over_4_mib_needs_the_manuals_option(run_stranger):
    code = code_blocks("grpc.md", "python")[0] + (
        "ones = np.ones(600_000, '<i4').tobytes()\n"
        "user = dict(keys=['user'], lengths=ones, values=ones, id_type='ID_TYPE_INT32')\n"
        "reply = stub.Lookup(embeddings_pb2.LookupRequest(batch_size=600_000, features=[user]))\n"
        "print(np.frombuffer(reply.values, '<f4').sum(dtype=int))\n"
    )
    assert run_stranger(code).stdout.endswith("\n2400000\n")
    assert "RESOURCE_EXHAUSTED" in run_stranger(code.replace(", options)", ")")).stderr


@needs_generator
def test_the_generated_code_is_that_of_the_protos(tmp_path):
    protos = [path.relative_to(ROOT) for path in ROOT.glob("protos/shardbag/v1/*.proto")]
    outputs = [f"--python_out={tmp_path}", f"--pyi_out={tmp_path}"]
    command = [GENERATOR, "-m", "grpc_tools.protoc", "-I", "protos", *outputs, *protos]
    subprocess.run(command, cwd=ROOT, check=True)
    fresh, committed = (
        {path.name: path.read_text() for path in folder.glob("shardbag/v1/*_pb2.py*")}
        for folder in (tmp_path, ROOT / "service")
    )
    assert len(fresh) == 2 * len(protos) > 0
    assert committed == fresh, "run `make protos`"


def health(address, service):
    with grpc.insecure_channel(address) as channel:
        request = health_pb2.HealthCheckRequest(service=service)
        reply = health_pb2_grpc.HealthStub(channel).Check(request, timeout=30)
    return health_pb2.HealthCheckResponse.ServingStatus.Name(reply.status)


@pytest.mark.parametrize("service", ["", "shardbag.v1.Embeddings"])
def test_health_says_whether_lookups_work(cluster, service):
    assert health(cluster.address, service) == "SERVING"
    with router([f"127.0.0.1:{free_port()}"]).wait_ready("/healthz") as alone:
        assert health(alone.address, service) == "NOT_SERVING"


def test_reflection_gives_a_service_and_all_that_it_imports(cluster):
    fronts = [(cluster.router, "Embeddings", "GetModel"), (cluster.shards[0], "Shard", "Stream")]
    for process, service, method in fronts:
        with grpc.insecure_channel(process.address) as channel:
            database = ProtoReflectionDescriptorDatabase(channel)
            name = f"shardbag.v1.{service}"
            assert {name, "grpc.health.v1.Health"} <= set(database.get_services())
            found = descriptor_pool.DescriptorPool(database).FindServiceByName(name)
            assert found.methods_by_name[method].output_type.full_name.startswith("shardbag.v1.")
        assert health(process.address, name) == "SERVING"


@pytest.mark.parametrize("method", ["Lookup", "GetModel"])
def test_bytes_that_are_no_message_are_an_invalid_request(cluster, method):
    with grpc.insecure_channel(cluster.address) as channel, pytest.raises(grpc.RpcError) as raised:
        channel.unary_unary(f"/shardbag.v1.Embeddings/{method}")(b"\xff\xff\xff", timeout=30)
    assert raised.value.code() == grpc.StatusCode.INVALID_ARGUMENT
