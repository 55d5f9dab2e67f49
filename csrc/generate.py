"""Build step: `generate.py FOLDER [RULE ...]` writes the sources, for all rules unless given."""

import sys
import types
from pathlib import Path


def main(folder: Path, names: list[str]) -> None:
    # The build has no torch, so the package is entered without running its __init__.
    package = types.ModuleType("mmopt")
    package.__path__ = [str(Path(__file__).resolve().parents[1] / "mmopt")]
    sys.modules["mmopt"] = package
    from mmopt.codegen.cpp import generated_files
    from mmopt.rules.compiled import COMPILED

    rules = [rule for rule in COMPILED if rule.name in names or not names]
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in generated_files(rules).items():
        path = folder / name
        if not path.exists() or path.read_text() != text:  # an untouched header rebuilds nothing
            path.write_text(text)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
