"""lit's configuration: `lit test/lit` runs every .mlir file here with this environment's tools."""
# ruff: noqa: F821  (lit provides `config`)

import os
import shlex
import sys
import sysconfig
import tempfile

import lit.formats

config.name = "quantir"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir"]
config.test_source_root = os.path.dirname(__file__)
config.test_exec_root = os.environ.get("QUANTIR_LIT_OUTPUT") or tempfile.mkdtemp(prefix="quantir-lit-")
config.environment["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
config.substitutions += [
    (r"(?<![\w-])quantir-opt(?= )", f"{shlex.quote(sys.executable)} -m quantir.cli.opt"),
    (r"\bFileCheck\b", "filecheck"),
]
