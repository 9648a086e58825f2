"""Bad input gets one message that names its cause, and a status other than 0."""

import shutil
import socket
import struct

import pytest

from tests.support.cluster import free_port

FREE = "--port=0 --http-port=0"
SHARD = f"shard {FREE} --index=0 --shards=1"
CASES = [
    (f"serve {FREE} {{missing}}", "missing"),
    (f"serve {FREE} {{empty}}", "empty"),
    (f"serve {FREE} {{text}} --pooling=sum", "text"),
    (f"serve {FREE} {{checkpoint}}", "pooling"),
    (f"serve {FREE} {{checkpoint}} --config={{missing}}", "missing"),
    (f"serve {FREE} {{checkpoint}} --config={{text}}", "text"),
    (f"serve {FREE} {{model}} --dtype=int8", "already imported"),
    (f"serve {FREE} {{model}} --plan={{text}}", "text"),
    (f"serve {FREE} {{model}} --plan={{missing}}", "missing"),
    (f"serve {FREE} {{model}} --memory=16B", "16 B"),
    (f"serve {FREE} {{model}} --memory=lots", "'lots' is not a size"),
    (f"serve {FREE} {{model}} --shards=0", "--shards"),
    (f"serve {FREE} {{model}} --sharding=column_wise", "row_wise"),
    (f"serve {FREE} {{model}} --tls-cert={{text}}", "--tls-key"),
    (f"serve {FREE} {{model}} --tls-cert={{text}} --tls-key={{text}}", "TLS certificate"),
    (f"serve {FREE} {{model}} --token-file={{missing}}", "missing"),
    (f"serve {FREE} {{model}} --token-file={{blank}}", "token"),
    (f"serve {FREE} {{model}} --max-request-bytes=0", "--max-request-bytes"),
    (f"serve {FREE} {{model}} --drain-seconds=nan", "--drain-seconds"),
    (f"serve {FREE} {{damaged}} --shards=2 --sharding=row_wise --log-level=error", "checksum"),
    (f"serve {FREE} ftp://127.0.0.1/model", "ftp://127.0.0.1/model"),
    ("serve {model} --port={busy} --http-port=0", "--port"),
    ("serve {model} --port=0 --http-port={busy}", "--http-port"),
    ("serve {model} --port={closed} --http-port={closed}", "cannot listen"),
    ("serve {model} --port=70000", "--port"),
    (f"{SHARD} {{missing}}", "missing"),
    (f"{SHARD} {{checkpoint}}", "shop.safetensors"),
    (f"{SHARD} {{model}} --index=1", "numbered 0 to 0"),
    (f"{SHARD} {{model}} --advertise=nowhere", "HOST:PORT"),
    (f"router {FREE}", "--shard"),
    (f"router {FREE} --shard=nowhere", "HOST:PORT"),
    (f"router {FREE} --shard=", "address"),
    ("router --shard=127.0.0.1:{closed} --port={busy} --http-port=0", "--port"),
    ("lookup 127.0.0.1:{closed} {request}", "127.0.0.1:{closed}"),
    ("lookup 127.0.0.1:{closed} {request} --timeout=0", "timeout"),
    ("lookup 127.0.0.1:{closed} {missing}", "missing"),
    ("lookup 127.0.0.1:{closed} {empty}", "empty"),
    ("lookup 127.0.0.1:{closed} {text}", "not valid JSON"),
    ("lookup http://127.0.0.1:{closed} {request}", "HOST:PORT"),
    ("status 127.0.0.1:{closed}", "127.0.0.1:{closed}"),
    ("status 127.0.0.1", "HOST:PORT"),
    ("status 127.0.0.1:{closed} --tls-ca={missing}", "missing"),
    ("stats", "status"),
]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory, items_dir, checkpoint):
    folder = tmp_path_factory.mktemp("inputs")
    (folder / "empty").mkdir()
    (folder / "text").write_text("Dear reader,\n")
    (folder / "blank").write_text("\n")
    (folder / "request").write_text('{"features": {"item": [[1]]}}')
    shutil.copytree(items_dir, folder / "damaged")
    (rows,) = folder.glob("damaged/1/rows-*")
    rows.write_bytes(rows.read_bytes().replace(struct.pack("<f", 7), struct.pack("<f", 8)))
    names = ("missing", "empty", "text", "blank", "request", "damaged")
    with socket.create_server(("127.0.0.1", 0)) as busy:
        ports = {"busy": busy.getsockname()[1], "closed": free_port()}
        yield (
            {n: folder / n for n in names} | {"model": items_dir, "checkpoint": checkpoint} | ports
        )


@pytest.mark.parametrize(("line", "cause"), CASES)
def test_one_message_names_the_cause(command, inputs, line, cause):
    status, output = command(*(word.format(**inputs) for word in line.split()))
    assert status in (1, 2)
    assert "Traceback" not in output
    assert output.count("error: ") + output.count("─ Error ─") == 1, output
    assert cause.format(**inputs) in output


def test_a_bad_variable_is_named(command, items_dir):
    status, output = command("serve", items_dir, SHARDBAG_HTTP_PORT="eighty")
    assert status == 2
    assert "SHARDBAG_HTTP_PORT" in output
