"""Rewrites the files that are generated from the types: `make generate`."""

import json
from importlib import import_module
from pathlib import Path

from tools.configuration_page import configuration_page

ROOT = Path(__file__).parents[1]


def generated_files() -> dict[Path, str]:
    return {
        ROOT / "proto/openapi/allocator.json": _openapi("allocator"),
        ROOT / "proto/openapi/verifier.json": _openapi("verifier"),
        ROOT / "docs/configuration.md": configuration_page(),
    }


def _openapi(service: str) -> str:
    # Constructed, so that no VIGOR_* variable of this shell has a say.
    settings = import_module(f"vigor_{service}.settings").Settings.model_construct()
    app = import_module(f"vigor_{service}.app").build_app(settings)
    return json.dumps(app.openapi(), indent=1, sort_keys=True) + "\n"


if __name__ == "__main__":
    for path, text in generated_files().items():
        path.write_text(text, encoding="utf-8")
