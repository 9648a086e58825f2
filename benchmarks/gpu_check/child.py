"""The process of one part. Its arguments are the part's name, and its settings as JSON."""

import json
import pkgutil
import sys
import traceback
from pathlib import Path

from benchmarks.gpu_check.part import PARTS, Check, Failed, Skipped


def main() -> None:
    name, settings = sys.argv[1], json.loads(sys.argv[2])
    check = Check(name, **settings | {key: Path(settings[key]) for key in ("data", "scratch")})
    try:
        pkgutil.resolve_name(f"benchmarks.gpu_check.{PARTS[name].function}")(check)
    except Skipped as reason:
        check.save(status="skipped", reason=str(reason))
    except Failed as reason:
        check.save(status="failed", reason=str(reason))
    except Exception as error:
        traceback.print_exc()
        check.save(status="failed", reason=f"{type(error).__name__}: {error}")
    else:
        check.save(status="passed", reason="")


if __name__ == "__main__":
    main()
