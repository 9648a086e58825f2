"""buf's checks of the protos, and the options that other languages' generators read."""

import json
import shutil
import subprocess

import pytest

from tests.compatibility.release import COMMIT, is_in_history
from tests.support.cluster import ROOT

needs_release = pytest.mark.skipif(not is_in_history(), reason=f"there is no commit {COMMIT}")


def buf(*arguments, cwd=ROOT):
    return subprocess.run(["buf", *arguments], cwd=cwd, capture_output=True, text=True)


def broken_rules(*arguments, cwd=ROOT):
    done = buf(*arguments, "--error-format=json", cwd=cwd)
    assert done.returncode == (100 if done.stdout else 0), done.stderr
    print(done.stdout)  # pytest shows it when the test has failed
    return {json.loads(line)["type"] for line in done.stdout.splitlines()}


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    archive = subprocess.check_output(["git", "archive", COMMIT, "protos"], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    return folder / "protos"


def edited(folder, old, new):
    """A copy of the protos, with one change to embeddings.proto."""
    shutil.copy(ROOT / "buf.yaml", folder)
    path = shutil.copytree(ROOT / "protos", folder / "protos") / "shardbag/v1/embeddings.proto"
    assert path.read_text().count(old) == 1
    path.write_text(path.read_text().replace(old, new))
    return folder


def test_the_protos_pass_the_linter():
    assert broken_rules("lint") == set()


def test_the_linter_can_fail(tmp_path):
    copy = edited(tmp_path, "max_keys", "maxKeys")
    assert broken_rules("lint", cwd=copy) == {"FIELD_LOWER_SNAKE_CASE"}


@needs_release
def test_the_protos_break_nothing_in_the_release(released):
    assert broken_rules("breaking", "--against", released) == set()


@needs_release
@pytest.mark.parametrize(
    ("old", "new", "rule"),
    [
        ("max_keys = 4", "max_keys = 400", "FIELD_NO_DELETE"),
        ("uint64 max_keys", "string max_keys", "FIELD_SAME_TYPE"),
        ("max_keys", "most_keys", "FIELD_SAME_NAME"),
        ("service Embeddings", "service EmbeddingsService", "SERVICE_NO_DELETE"),
        (
            "option go_",
            "option java_multiple_files = true;\noption go_",
            "FILE_SAME_JAVA_MULTIPLE_FILES",
        ),
    ],
)
def test_a_breaking_change_is_caught(released, tmp_path, old, new, rule):
    assert rule in broken_rules("breaking", "--against", released, cwd=edited(tmp_path, old, new))


def test_every_proto_names_the_same_go_and_java_packages():
    done = buf("build", "--path=protos/shardbag", "--exclude-imports", "--output=-#format=json")
    options = [file.get("options") for file in json.loads(done.stdout)["file"]]
    expected = {"goPackage": "shardbag/v1;shardbagv1", "javaPackage": "shardbag.v1"}
    assert options == [expected] * len(list(ROOT.glob("protos/shardbag/v1/*.proto")))
