from tests.support.cluster import Cluster
from tests.support.documented import code_blocks


def test_the_example_prints_what_the_page_says(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    writing, reading = code_blocks("keyed/tables.md", "python")
    exec(writing, names := {})
    with Cluster(tmp_path / "models/shop", 2) as cluster:
        exec(reading.replace("127.0.0.1:50051", cluster.address), names)
        said = [line.partition("  # ")[2] for line in reading.splitlines() if "print" in line]
        assert capsys.readouterr().out.splitlines() == said
