from pathlib import Path

from deploy.dashboards.service import service
from deploy.dashboards.shards import shards
from deploy.dashboards.widgets import as_json

FOLDER = Path(__file__).parents[1] / "chart" / "files" / "dashboards"


def files() -> dict[str, str]:
    return {"shardbag-service.json": as_json(service()), "shardbag-shards.json": as_json(shards())}


if __name__ == "__main__":
    for name, text in files().items():
        (FOLDER / name).write_text(text)
