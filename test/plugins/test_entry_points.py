"""Plug-ins as they are installed: found through entry points, in processes of their own."""

import os
import runpy
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from xml.etree import ElementTree

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "plugin"
DOUBLE = """
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = "quantir.elementwise"(%x, %x) {function = "add", unsigned = false}
      : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
  return %y : tensor<4xf32>
}
"""
COMPILE = f"""
import numpy, quantir
print(quantir.compile({DOUBLE!r}, progress=print)(numpy.full(4, 3, "f"))[0][0])
"""
SWAP = """
from torch_mlir import ir
from quantir.ir.traversal import walk
from quantir.passes.options import Placed

def swap(module, options):
    for op in walk(module, "quantir.elementwise"):
        op.attributes["function"] = ir.StringAttr.get("FUNCTION")

SWAP = Placed(swap, after="imported")
"""


class Site:
    """A folder on the path, into which distributions are put as pip would."""

    def __init__(self, folder):
        self.folder = folder

    def install(self, name, groups, **modules):
        (info := self.folder / f"{name.replace('-', '_')}-1.0.dist-info").mkdir(exist_ok=True)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        rows = [
            [f"[{group}]", *(f"{key} = {value}" for key, value in points.items())]
            for group, points in groups.items()
        ]
        (info / "entry_points.txt").write_text("\n".join(line for row in rows for line in row))
        for module, text in modules.items():
            (self.folder / f"{module}.py").write_text(text)

    def run(self, *arguments, status=0, **variables):
        variables = os.environ | {"PYTHONPATH": str(self.folder), "PYTHONDONTWRITEBYTECODE": "1"} | variables
        done = subprocess.run(
            [sys.executable, *map(str, arguments)],
            capture_output=True,
            text=True,
            cwd=self.folder,
            env=variables,
        )
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    def quantir(self, *arguments, **options):
        return self.run("-m", "quantir.cli", *arguments, **options)


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


@pytest.fixture
def acme(site):
    shutil.copytree(EXAMPLE / "acme", site.folder / "acme")
    site.install(
        "quantir-acme", tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]["entry-points"]
    )
    return site


def test_the_example_s_op_converters_pass_and_back_end_work(acme):
    assert "work." in acme.run(shutil.copy(EXAMPLE / "check.py", acme.folder))


def test_a_saved_model_needs_its_back_end_and_no_compiler(acme):
    (acme.folder / "double.mlir").write_text(DOUBLE)
    acme.quantir("compile", "double.mlir", "--backend", "acme")
    load = "import quantir, sys; quantir.load('double.quantir');"
    load += "assert not {'torch', 'torch_mlir'} & set(sys.modules)"
    acme.run("-c", load)
    assert "'acme', which is not installed" in acme.run("-c", load, status=1, QUANTIR_PLUGINS="")


def test_the_cache_knows_of_a_pass_and_of_a_change_to_it(site):
    assert site.run("-c", COMPILE).endswith("6.0\n")
    for function, result in (("multiply", "9.0"), ("subtract", "0.0")):
        site.install(
            "swapper",
            {"quantir.passes": {"swap": "swapper:SWAP"}},
            swapper=SWAP.replace("FUNCTION", function),
        )
        assert site.run("-c", COMPILE).endswith(f"generating code\n{result}\n")
    assert site.run("-c", COMPILE).endswith("found the model in the cache\n0.0\n")
    assert site.run("-c", COMPILE, QUANTIR_PLUGINS="another").endswith("found the model in the cache\n6.0\n")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (
            "raise RuntimeError('no licence')",
            "The plug-in swapper cannot be loaded: its entry point `swap =",
        ),
        ("SWAP = 3", "it gives 3, which is neither a function nor a Placed"),
        (SWAP.replace("imported", "nowhere"), "The pass swap of swapper is placed at 'nowhere'"),
        (SWAP.replace("swap", "clean_up"), "Both Quantir and swapper define 'clean-up' in quantir.passes"),
        (SWAP, "The pass swap failed, which is a bug in swapper"),
    ],
    ids=["raises", "wrong type", "no such point", "name taken", "invalid IR"],
)
def test_a_faulty_plug_in_is_named(site, source, message):
    site.install("swapper", {"quantir.passes": {"swap": "swapper:SWAP"}}, swapper=source)
    assert message in site.run("-c", COMPILE, status=1)


def test_a_broken_back_end_leaves_the_others_alone(site):
    site.install("broken", {"quantir.backends": {"npu": "no_such_module:BACKEND"}})
    assert site.run("-c", COMPILE).endswith("6.0\n")
    assert "The plug-in broken cannot be loaded" in site.quantir("devices", status=1)


@pytest.mark.slow
def test_the_suite_writes_a_report_and_a_first_set_of_expected_failures(acme):
    (acme.folder / "none.py").write_text("XFAILS = {}")
    command = "conformance", "-c", "acme", "-f", "int4_groups|avg_pool_skips", "-j", "1"
    outputs = "--junit", "report.xml", "--write-xfails", "first.py"
    assert "1 passed, 1 failed\nWrote 1 expected" in acme.quantir(*command, "--xfails", "none.py", *outputs)
    suite = ElementTree.parse(acme.folder / "report.xml").find("testsuite")
    assert [suite.get(key) for key in ("tests", "failures", "skipped")] == ["2", "1", "0"]
    assert "multiplies only integers" in suite.find("testcase[@name='int4_groups']/failure").get("message")
    assert runpy.run_path(acme.folder / "first.py")["XFAILS"]["int4_groups"].stage == "compile"
    assert "1 passed, 1 failed as expected" in acme.quantir(*command, "--xfails", "first.py")


def test_the_tutorial_is_short():
    assert len((EXAMPLE.parents[1] / "docs" / "tutorial.md").read_text().splitlines()) <= 200
