"""Each lit test, as a pytest test."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent / "lit"


@pytest.mark.parametrize("path", sorted(ROOT.rglob("*.mlir")), ids=lambda path: str(path.relative_to(ROOT)))
def test_lit(path, tmp_path):
    command = [sys.executable, "-c", "from lit.main import main; main()", "--verbose", "--workers=1", path]
    environment = os.environ | {"QUANTIR_LIT_OUTPUT": str(tmp_path)}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
