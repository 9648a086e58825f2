"""Reads a YAML or JSON file without the silent surprises of either."""

import json
from pathlib import Path
from typing import Any

import yaml

from shardbag.base import strict_json
from shardbag.base.errors import InvalidModel
from shardbag.base.names import first_repeated

# Far above any config, and low enough that a checkpoint given by mistake is not read.
_MAX_BYTES = 16 * 2**20
_KEPT_TAGS = ("tag:yaml.org,2002:null", "tag:yaml.org,2002:merge")
# Aliases may make a document this many values for each of its characters.
_VALUES_PER_CHARACTER = 16


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as text, since YAML would turn the names `no` and `010` into False and 8."""

    def __init__(self, stream: bytes) -> None:
        super().__init__(stream)
        self._most = 2**16 + _VALUES_PER_CHARACTER * len(stream)
        self._values = 0
        self._sizes: dict[yaml.Node, int] = {}

    def compose_node(self, parent: Any, index: Any) -> yaml.Node:
        """Aliases of aliases multiply, so this counts the values that they stand for."""
        before, is_alias = self._values, self.check_event(yaml.AliasEvent)
        node = super().compose_node(parent, index)
        # An alias of a value that is not finished is inside that value.
        self._values += self._sizes.get(node, self._most) if is_alias else 1
        if self._values > self._most:
            raise yaml.MarkedYAMLError(problem="its aliases stand for too many values")
        self._sizes[node] = self._values - before
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        keys = (key.value for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        if twice := first_repeated(keys):
            raise yaml.MarkedYAMLError(
                problem=f"{twice!r} is given twice", problem_mark=node.start_mark
            )
        return node


_TextLoader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag in _KEPT_TAGS]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}


def read_document(path: Path) -> Any:
    """Errors leave it to the caller to name the file."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise InvalidModel(f"cannot read it: {error.strerror}") from None
    if len(data) > _MAX_BYTES:
        raise InvalidModel("it is too large to be the YAML or JSON file that is expected here")
    try:
        if path.suffix.lower() == ".json":
            return strict_json.loads(data)
        return yaml.load(data, _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        problem = ", ".join(filter(None, [error.context, error.problem]))
        raise InvalidModel(f"not valid YAML: {line}{problem}") from None
    except (yaml.YAMLError, UnicodeError):
        raise InvalidModel("it is not YAML or JSON text; save it as UTF-8") from None
    except strict_json.RepeatedKey as error:
        raise InvalidModel(f"{error} in one object") from None
    except json.JSONDecodeError as error:
        raise InvalidModel(f"not valid JSON: {error}") from None
    except (ValueError, RecursionError) as error:
        raise InvalidModel(f"cannot parse it: {error}") from None
    except (LookupError, AttributeError, TypeError, OverflowError):  # PyYAML does not check these.
        raise InvalidModel(
            "not valid YAML: a value does not suit its !!tag, or an escape is not a character"
        ) from None
