"""The package as users install it, run outside the checkout.

Nothing is downloaded. Each environment links to this one's copies of what the package declares, and
to nothing else, so that an undeclared dependency is missing.
"""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from importlib import metadata
from pathlib import Path
from urllib.parse import quote

import pytest
from packaging.requirements import Requirement

from tests.support.cluster import ROOT, Process, shard
from tests.support.documented import DOCUMENTED

pytestmark = pytest.mark.heavy

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
CPU = PROJECT["optional-dependencies"]["cpu"]
OUTSIDE = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
BUILT = "compiled" if shutil.which("cc") else "numpy"


def check(*command, cwd=None, env=OUTSIDE):
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def with_dependencies(requirements):
    found, waiting = {}, list(map(Requirement, requirements))
    while waiting:
        wanted = waiting.pop()
        distribution = metadata.distribution(wanted.name)
        if (key := (distribution.name, *wanted.extras)) in found:
            continue
        found[key] = distribution
        for needed in map(Requirement, distribution.requires or ()):
            extras = [{"extra": extra} for extra in ("", *wanted.extras)]
            if not needed.marker or any(map(needed.marker.evaluate, extras)):
                waiting.append(needed)
    return found.values()


def install(folder, package, *also_needed, env=OUTSIDE):
    """The `shardbag` command of a new environment."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    for distribution in with_dependencies([*PROJECT["dependencies"], *also_needed]):
        for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (packages / name).is_symlink():
                (packages / name).symlink_to(distribution.locate_file(name))
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python", "install"]
    check(*pip, "--no-index", "--no-build-isolation", "--no-compile", package, cwd=folder, env=env)
    return folder / "bin/shardbag"


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as one commit, so that what is not yet committed is tested too."""
    folder = tmp_path_factory.mktemp("repository")
    for name in ("service", "shards"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for file in filter(Path.is_file, ROOT.iterdir()):
        if file.name != ".git":
            shutil.copy(file, folder)
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Everything"]):
        check("git", *identity, *step, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository):
    check(sys.executable, "-m", "hatchling", "build", "--target=wheel", cwd=repository)
    (built,) = repository.glob("dist/*.whl")
    return built


def implementation(command):
    code = "from shardbag import native; print(native.IMPLEMENTATION)"
    return check(command.with_name("python"), "-c", code, cwd=command.parent).strip()


def check_demo(command):
    assert implementation(command) == BUILT
    output = check(command, "demo", cwd=command.parents[1])
    assert "random, not trained" in output
    assert "on 2 shards" in output
    matching = [line.split()[0] for line in output.splitlines() if "matches local torch" in line]
    assert matching == ["sparse", "weighted", "dense-only"]
    assert " p99 " in output


def test_a_wheel_runs_the_demo(wheel, tmp_path):
    check_demo(install(tmp_path, f"{wheel}[cpu]", *CPU))


def test_an_install_from_git_runs_the_demo(repository, tmp_path):
    package = f"shardbag[cpu] @ git+file://localhost{quote(str(repository))}"
    check_demo(install(tmp_path, package, *CPU, "hatchling"))


def test_an_install_from_an_sdist_compiles(repository, tmp_path):
    check(sys.executable, "-m", "hatchling", "build", "--target=sdist", cwd=repository)
    (sdist,) = repository.glob("dist/*.tar.gz")
    assert implementation(install(tmp_path, sdist, "hatchling")) == BUILT


def test_an_install_needs_no_compiler(repository, tmp_path):
    env = OUTSIDE | {"CC": str(tmp_path / "missing")}
    assert implementation(install(tmp_path, repository, "hatchling", env=env)) == "numpy"


@pytest.fixture(scope="module")
def without_torch(wheel, tmp_path_factory):
    command = install(tmp_path_factory.mktemp("base"), wheel)
    probe = "from importlib.util import find_spec; print(find_spec('torch'))"
    assert check(command.with_name("python"), "-c", probe) == "None\n"
    return command


@pytest.fixture(scope="module")
def model_dir(tmp_path_factory):
    return DOCUMENTED.write(tmp_path_factory.mktemp("models") / "ctr")


def test_router_and_client_need_no_torch(without_torch, model_dir, tmp_path):
    class Installed(Process):
        def start(self):
            command, log = [without_torch, *self._arguments], self._log
            self.popen = subprocess.Popen(command, stderr=log, env=OUTSIDE, cwd=tmp_path)

    (tmp_path / "request").write_text('{"features": {"user": [[7]]}}')
    with shard(model_dir, 0, 1) as only, Installed("router", f"--shard={only.address}") as router:
        assert "v1/explain" in router.wait_ready().request("/")[1]
        for way in ([], ["--direct"]):
            answer = check(without_torch, "lookup", router.address, "request", *way, cwd=tmp_path)
            assert json.loads(answer)["values"] == [[8, 8]]


@pytest.mark.parametrize("line", ["shard ctr --index=0 --shards=1", "serve ctr", "demo"])
def test_what_needs_torch_says_what_to_install(without_torch, model_dir, line):
    command = [without_torch, *line.split()]
    done = subprocess.run(command, cwd=model_dir.parent, env=OUTSIDE, capture_output=True)
    (message,) = done.stderr.decode().splitlines()
    assert done.returncode == 1
    assert message.startswith("error: a shard needs torch")
    assert "cpu or cuda extra" in message


def test_the_package_knows_its_version_and_exports_the_error_of_bad_models(without_torch):
    code = """if True:
        import shardbag
        from importlib import metadata
        assert shardbag.__version__ == metadata.version("shardbag")
        try:
            shardbag.publish_update("nowhere", {})
        except shardbag.InvalidModel:
            print(shardbag.__version__)
        """
    version = check(without_torch.with_name("python"), "-c", code, cwd=without_torch.parent)
    assert check(without_torch, "--version") == f"shardbag {version}"
