# Enable with `.venv/bin/pre-commit install`. The hooks use the versions in .venv, as CI does.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix
        language: system
        types_or: [python, pyi]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format
        language: system
        types_or: [python, pyi]
      - id: lint
        name: types and import layers
        entry: make lint
        language: system
        files: ^(iid_correct|exporters)/
        pass_filenames: false
