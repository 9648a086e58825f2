"""Any checkpoint or config gets a result or a shardbag error, in bounded time and memory.

FUZZ_EXAMPLES sets how many inputs each test tries. With it, every run tries other inputs.
"""

import io
import json
import os
import pickle
import tempfile
import time
import tracemalloc
import zipfile
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from shardbag.base.errors import Error
from shardbag.checkpoints.config import TableConfig, config_schema, load_config
from shardbag.checkpoints.draft import draft_config
from shardbag.checkpoints.formats.detect import open_checkpoint
from shardbag.checkpoints.importer import import_checkpoint
from shardbag.planner.planner import make_plan
from tests.fuzz import checkpoint_files as files

EXAMPLES = os.environ.get("FUZZ_EXAMPLES")
fuzz = settings(
    max_examples=int(EXAMPLES or 25),
    derandomize=not EXAMPLES,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
# The inputs are a few KiB, and take milliseconds. These bounds catch what a header only claims.
MAX_CPU_SECONDS, MAX_BYTES = 5, 64 * 2**20
EDGES = [
    0,
    1,
    2,
    3,
    4,
    6,
    24,
    -1,
    255,
    2**28,
    2**31 - 1,
    2**32 - 1,
    2**40,
    2**63 - 1,
    2**63,
    10**30,
]


@contextmanager
def bounded():
    tracemalloc.start()
    start = time.thread_time()
    try:
        yield
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < MAX_BYTES
    assert time.thread_time() - start < MAX_CPU_SECONDS


@contextmanager
def written(contents):
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name) / "saved").mkdir()
        for file, data in contents.items():
            (folder / file).write_bytes(data)
        yield folder if len(contents) > 1 else folder / file, Path(name)


def check(contents):
    """Inspects and imports these files. Gives the import's error, if it has one."""
    with written(contents) as (path, scratch), bounded():
        with suppress(Error):
            draft = draft_config(*open_checkpoint(path))
            assert set(yaml.safe_load(draft.encode())) == {"is_weighted", "tables"}
        try:
            import_checkpoint(path, scratch / "ctr", pooling="sum")
        except Error as error:
            # Running out of memory must not pass for a refusal.
            assert not isinstance(error.__cause__ or error.__context__, MemoryError)
            return str(error)


def check_config(name, data):
    with written({name: data}) as (path, _), bounded():
        try:
            make_plan(config_schema(load_config(path)), 2)
        except Error as error:
            return str(error)


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    saved = files.real_files(tmp_path_factory.mktemp("real"))
    assert {kind: check(contents) for kind, contents in saved.items()} == dict.fromkeys(saved)
    return saved


numbers = st.sampled_from(EDGES)
shapes = st.lists(numbers, max_size=3).map(tuple)
names = st.text(max_size=4) | st.sampled_from(["", ".", "a\nb: c", "\ud800", "\0", "x" * 300])
scalars = st.none() | st.booleans() | numbers | st.floats() | names
values = st.recursive(
    scalars,
    lambda each: st.lists(each, max_size=3) | st.dictionaries(names, each, max_size=2),
    max_leaves=4,
)
words = st.builds(
    lambda n, size: (n % 256**size).to_bytes(size, "little"), numbers, st.sampled_from([1, 2, 4, 8])
)
splices = words | st.binary(max_size=3) | numbers.map(lambda n: str(n).encode())


@st.composite
def mutated(draw, data):
    data = bytearray(data)
    for _ in range(draw(st.sampled_from([1, 1, 2, 3]))):
        at, new = draw(st.sampled_from(range(len(data) + 1))), draw(splices)
        replaced = draw(st.sampled_from([len(new)] * 6 + [0, 1, len(data)]))
        data[at : at + replaced] = new
    return bytes(data)


@st.composite
def altered(draw, value, others=values):
    """A valid structure, with one or two of its values replaced or left out."""
    for _ in range(draw(st.sampled_from([1, 1, 1, 2]))):
        path = draw(st.sampled_from(list(files.paths_in(value))))
        new = draw(numbers | shapes | others | st.just(files.LEFT_OUT))
        value = files.replaced(value, path, new)
    return value


@pytest.mark.parametrize("kind", files.KINDS)
@fuzz
@given(data=st.data())
def test_a_real_file_with_changed_bytes(real, kind, data):
    name = data.draw(st.sampled_from(sorted(real[kind])))
    check(real[kind] | {name: data.draw(mutated(real[kind][name]))})


@pytest.mark.parametrize("kind", ["zip", "npz"])
@fuzz
@given(data=st.data())
def test_a_changed_record_under_a_right_checksum(real, kind, data):
    [(name, content)] = real[kind].items()
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        records = {each: archive.read(each) for each in archive.namelist()}
    chosen = data.draw(st.sampled_from([each for each in records if each.endswith(("pkl", "npy"))]))
    check({name: files.zipped(records | {chosen: data.draw(mutated(records[chosen]))})})


@fuzz
@given(st.lists(st.sampled_from(files.INSTRUCTIONS) | words, max_size=30))
def test_any_pickle_instructions(instructions):
    check(files.torch_zip(b"\x80\x04" + b"".join(instructions) + pickle.STOP))


@fuzz
@given(altered(files.STATE_DICT), st.booleans())
def test_an_altered_state_dict(state, is_legacy):
    check((files.torch_legacy if is_legacy else files.torch_zip)(files.pickled(state)))


@fuzz
@given(shapes, shapes, numbers, numbers, names)
def test_any_view_of_a_storage(shape, strides, offset, count, name):
    view = files.tensor(shape, (*strides, 0, 0, 0)[: len(shape)], offset, count)
    check(files.torch_zip(files.pickled({f"embedding_bags.t{name}.weight": view})))


@fuzz
@given(st.data())
def test_altered_distributed_metadata(real, data):
    name = data.draw(st.sampled_from([".metadata", "__0.metadata"]))
    content = real["distributed"]["__0_0.distcp"]
    metadata = data.draw(altered(files.distributed_metadata(content)))
    check({name: files.pickled(metadata), "__0_0.distcp": content})


@fuzz
@given(altered(files.SAFETENSORS_HEADER), altered(files.SHARDING), st.integers(0, 2))
def test_an_altered_safetensors_header(header, sharding, which):
    if which:
        header = files.SAFETENSORS_HEADER | {
            "__metadata__": {"DCP_SHARDING_INFO": json.dumps(sharding)}
        }
    check(files.safetensors(header))


@fuzz
@given(st.data())
def test_an_altered_index(real, data):
    # Whatever the index names stays in its folder.
    others = st.sampled_from([None, [], {}, "", ".", "\0", "\ud800", "x" * 300, *real["index"]])
    index = data.draw(altered(json.loads(real["index"][files.INDEX]), others))
    check(real["index"] | {files.INDEX: json.dumps(index).encode()})


dtypes = st.sampled_from(
    ["<f4", ">f2", "<f16", "|S0", "|S4", "<U0", "<U1", "<u8", "|O", "(2,)f4", "V0"]
)


@fuzz
@given(
    dtypes | values,
    shapes | st.sampled_from([(6,), (6, 4), (6, 0), (0, 4)]) | values,
    st.booleans(),
    st.sampled_from([b"\0", b"\1", b"\xff"]),
    st.sampled_from(["alone", "as keys", "as rows"]),
)
def test_any_numpy_header(dtype, shape, is_fortran, byte, role):
    array = files.npy(dtype, shape, is_fortran, byte)
    if role == "alone":
        check({"t.npy": array})
    else:
        rows, keys = files.npy("<f4", (6, 4)), files.npy("<i8", (0,))
        pair = (rows, array) if role == "as keys" else (array, keys)
        check({"t.npz": files.zipped(dict(zip(["rows.npy", "ids.npy"], pair, strict=True)))})


@fuzz
@given(altered(files.CONFIG), st.sampled_from(list(TableConfig.model_fields)), values | numbers)
def test_an_altered_config(config, key, value):
    check_config("c.json", json.dumps(config).encode())
    table = files.CONFIG["tables"][0] | {key: value}
    check_config("c.yaml", yaml.safe_dump({"tables": [table]}).encode())


YAML_TAGS = "int float bool timestamp binary set omap pairs map seq str"
YAML_WORDS = [
    *["&a ", "*a ", "<<: ", "[", "]", "{", "}", ", ", ": ", "? ", "- ", "\n", "  ", "x", "1", '"'],
    *["tables: ", "name: ", "%YAML 9", "---", '"\\UFFFFFFFF"', "="],
    *(f"!!{tag} " for tag in YAML_TAGS.split()),
]


@fuzz
@given(
    mutated(yaml.safe_dump(files.CONFIG).encode()),
    mutated(json.dumps(files.CONFIG).encode()),
    st.lists(st.sampled_from(YAML_WORDS), max_size=8),
)
def test_any_config_text(as_yaml, as_json, words):
    check_config("c.yaml", as_yaml)
    check_config("c.json", as_json)
    check_config("c.yaml", f"tables: {''.join(words)}".encode())


def doubled(pair, times=60):
    """Pickle instructions for a value that holds the one before it twice, and so on."""
    return (b"q\0h\0" + pair) * times


def raw(instructions):
    return files.torch_zip(files.pickled(instructions))


def with_size(contents, name, size):
    """The archive's directory gives this record another size, and no checksum to check."""
    [(file, data)] = contents.items()
    at = data.rindex(name.encode()) - 46
    sizes = bytes(4) + data[at + 20 : at + 24] + size.to_bytes(4, "little")
    return {file: data[: at + 16] + sizes + data[at + 28 :]}


GIB = (2**30).to_bytes(8, "little")
TABLE = files.instructions(files.tensor())
LONG_TABLE = raw({files.NAME: files.tensor((2**20, 4), count=2**22)})
ODD_DTYPE = files.Call(
    files.Global("torch._rebuild_meta_tensor_no_storage"), (b"\x8c\1a\x8c\4b\nc:\x93", ())
)
EMPTY_KEYS = files.npy("<i8", (0,))
FOUND = {
    "a memo's index": (raw(b"}r\0\0\0\x08"), "no embedding table"),
    "a length of bytes": (raw(b"\x8e" + GIB), "damaged"),
    "a length of a bytearray": (raw(b"\x96" + GIB), "damaged"),
    "a length of a frame": (files.torch_legacy(b"\x80\x04\x95" + GIB), "damaged"),
    "a deep key": (raw(b"})" + b"\x85" * 1000 + b"Ns"), "nested too deeply"),
    "a doubling key": (raw(b"})" + doubled(b"\x86") + b"Ns"), "repeats its values"),
    "doubling tuples": (raw(b")" + doubled(b"\x86")), "no embedding table"),
    "a doubling tensor": (raw(TABLE + doubled(b"\x86")), "repeats its values"),
    "a doubling shape": (raw(files.tensor(b")" + doubled(b"\x86"))), "not a whole number"),
    "an expanded table": (raw({files.NAME: files.tensor((6, 2**28), (0, 0))}), "is expanded"),
    "an unused stride": (raw({files.NAME: files.tensor((1, 4), (2**62, 1))}), None),
    "a record's size": (with_size(LONG_TABLE, "model/data/0", 2**24), "is cut short"),
    "half a character": (raw({"embeddings.\ud800.weight": files.tensor()}), "not UTF-8"),
    "a line break in a dtype": (raw({files.NAME: files.tensor(), "x": ODD_DTYPE}), None),
    "a NumPy header's length": ({"t.npy": b"\x93NUMPY\2\0" + GIB}, "damaged NumPy file"),
    "an empty table's dim": (
        {"t.npz": files.zipped({"r.npy": files.npy("<f4", (0, 2**28)), "i.npy": EMPTY_KEYS})},
        "no rows and a dim",
    ),
    "a key that is not Unicode": (
        {
            "t.npz": files.zipped(
                {"r.npy": files.npy("<f4", (1, 4)), "i.npy": files.npy("<U1", (1,), byte=b"\1")}
            )
        },
        "not Unicode",
    ),
    "a safetensors entry as a list": (
        files.safetensors({files.NAME: ["F32", [6, 4], [0, 96]]}),
        "damaged header",
    ),
    "a NUL in an index": ({files.INDEX: b'{"weight_map": {"a": "\\u0000"}}'}, "no valid"),
}


@pytest.mark.parametrize("case", FOUND)
def test_a_checkpoint_that_once_crashed_or_ran_away(case):
    contents, message = FOUND[case]
    error = check(contents)
    assert message in error if message else error is None


MERGES = "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(60))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        pytest.param("a0: &a0 {x: y}\n" + MERGES, "too many values", id="merges"),
        ("tables: &a [*a]", "too many values"),
        ("tables: !!bool maybe", "does not suit its !!tag"),
        ("tables: !!timestamp x", "does not suit its !!tag"),
        ('tables: "\\UFFFFFFFF"', "not a character"),
    ],
)
def test_a_config_that_once_crashed_or_ran_away(text, message):
    assert message in check_config("c.yaml", text.encode())


def test_values_that_are_shared_in_ordinary_ways_are_read():
    shared = ", ".join(f"{{<<: *t, name: t{n}, feature_names: *f}}" for n in range(20))
    first = "&t {name: t, num_embeddings: 6, embedding_dim: 4, feature_names: &f [a, b]}"
    assert check_config("c.yaml", f"tables: [{first}, {shared}]".encode()) is None
    grid = pickle.dumps([[0] * 3000] * 3000, 2)[2:-1]
    assert check(raw({files.NAME: files.tensor(), "grid": grid})) is None
