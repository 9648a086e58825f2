# The checks of `make lint`, run from .venv so that they have the versions in requirements-dev.txt.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types_or: [python, pyi]
        require_serial: true
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types_or: [python, pyi]
        require_serial: true
      # These two check whole packages, since a change to one file can break another.
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^(service/|shards/|pyproject\.toml$)
        pass_filenames: false
      - id: lint-imports
        name: lint-imports
        entry: .venv/bin/lint-imports
        language: system
        files: ^(service/|shards/|pyproject\.toml$)
        pass_filenames: false
