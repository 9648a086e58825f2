"""The rules of CONTRIBUTING.md that no linter holds."""

import ast
import re
from collections import Counter

from tests.support.cluster import ROOT

MAX_FILES_IN_A_FOLDER = 16


def files(folders, pattern):
    found = [path for folder in folders for path in (ROOT / folder).rglob(pattern)]
    assert found
    skipped = {"__pycache__", "fixtures", "v1"}
    return [p for p in found if p.is_file() and skipped.isdisjoint(p.relative_to(ROOT).parts)]


def public_classes():
    for path in files(["service", "shards"], "*.py"):
        for node in ast.parse(path.read_text("utf-8")).body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                yield node


def test_no_folder_has_grown_past_one_job():
    everything = files(["service", "shards", "tests", "benchmarks", "docs", "deploy"], "*")
    counts = Counter(str(path.parent) for path in everything)
    assert {folder: n for folder, n in counts.items() if n > MAX_FILES_IN_A_FOLDER} == {}


def test_every_public_class_says_what_it_is():
    assert [node.name for node in public_classes() if not ast.get_docstring(node)] == []


def test_no_two_public_classes_share_a_name():
    counts = Counter(node.name for node in public_classes())
    assert [name for name, count in counts.items() if count > 1] == []


def test_links_in_the_docs_lead_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)$", page.read_text("utf-8"), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings}

    broken = []
    for page in [*ROOT.glob("*.md"), *files(["docs"], "*.md")]:
        for name, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert broken == []


def test_the_files_that_the_architecture_page_names_exist():
    names = re.findall(r"`([\w/]+\.py)`", (ROOT / "docs/architecture.md").read_text("utf-8"))
    roots = ROOT / "service/shardbag", ROOT / "shards/shardbag_shards", ROOT
    assert names
    assert [name for name in names if not any((root / name).exists() for root in roots)] == []
