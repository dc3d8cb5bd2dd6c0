"""Each lit test, as a pytest test."""

import io
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from quantir.cli import opt

ROOT = Path(__file__).parent / "lit"

each_file = pytest.mark.parametrize(
    "path", sorted(ROOT.rglob("*.mlir")), ids=lambda path: str(path.relative_to(ROOT))
)


@each_file
def test_run_lines(path, monkeypatch, capsysbinary):
    """Starting `quantir-opt` takes most of a lit test's time, so here it runs in this process."""
    pipelines = re.findall(r"// RUN: (.*)", path.read_text())
    assert pipelines
    for pipeline in pipelines:
        piped = b""
        for command in pipeline.split(" | "):
            tool, *arguments = (word.replace("%s", str(path)) for word in shlex.split(command))
            if tool == "FileCheck":
                subprocess.run([sys.executable, "-m", "filecheck", *arguments], input=piped, check=True)
                continue
            monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(piped)))
            assert (tool, opt.main(arguments)) == ("quantir-opt", 0)
            piped = capsysbinary.readouterr().out


@pytest.mark.slow
@each_file
def test_lit(path, tmp_path):
    command = [sys.executable, "-c", "from lit.main import main; main()", "--verbose", "--workers=1", path]
    environment = os.environ | {"QUANTIR_LIT_OUTPUT": str(tmp_path)}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
