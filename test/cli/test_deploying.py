"""What the commands do with saved models: `export`, `upgrade`, and knowing one when they see it."""

import os
import shutil

import pytest

from quantir.runtime import archive
from quantir.runtime.targets import host_architecture
from test.processes import in_new_python
from test.runtime.test_saved_versions import FILES, SAVED

OWN, FOREIGN = ("x86-64-v2", "armv8")[:: 1 if host_architecture() == "x86_64" else -1]


@pytest.fixture
def folder(tmp_path):
    shutil.copy(SAVED / f"version2-{OWN}.quantir", tmp_path / "model.quantir")
    return tmp_path


def test_a_model_is_exported_beside_itself_without_the_compiler(folder):
    code = (
        "import sys; from quantir.cli.main import main; main('export model.quantir -o . --name net'.split());"
        "print({'torch', 'torch_mlir', 'llvmlite'} & set(sys.modules))"
    )
    assert in_new_python(code, cwd=folder).endswith("set()")
    names = "example.c libnet.a libnet.so model.quantir net.h net.weights"
    assert sorted(os.listdir(folder)) == names.split()


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        *(
            (f"--name '{name}'", 2, "ASCII letters")
            for name in ("", "9a", "a-b", "../a", "é", "a\n", "a" * 129)
        ),
        ("--name pthread", 2, "the system's pthread_create"),
        ("--cc no-such-compiler", 1, "no-such-compiler cannot be run"),
        ("--cc 'cc -no-such-flag'", 1, "no-such-flag"),
        ("-o model.quantir", 2, "Cannot write model.quantir"),
    ],
)
def test_a_refused_export_writes_nothing(quantir, folder, options, status, words):
    assert words in quantir(f"export model.quantir -o out {options}", status).err
    assert os.listdir(folder) == ["model.quantir"]


def test_a_compiler_for_another_architecture_is_refused(quantir):
    assert "Name a compiler" in quantir(f"export {SAVED}/version2-{FOREIGN}.quantir --cc cc", 2).err


def test_a_failed_export_leaves_the_earlier_files_and_the_model(quantir, folder):
    (folder / "model.h").write_text("old")
    (folder / "example.c").mkdir()
    assert "Cannot write example.c" in quantir("export model.quantir", 2).err
    assert (folder / "model.h").read_text() == "old" and len(os.listdir(folder)) == 3
    (folder / "model.quantir").rename(folder / "model.weights")
    assert "would replace the source" in quantir("export model.weights", 2).err


def test_native_code_is_not_run_under_the_name_of_a_source_model(quantir, folder):
    (folder / "model.quantir").rename(folder / "model.onnx")
    assert "holds native code" in quantir("bench model.onnx", 2).err


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_an_upgraded_file_has_the_current_format_and_the_same_contents(quantir, folder, path):
    shutil.copy(path, folder / "old.quantir")
    quantir("upgrade old.quantir -o new.quantir")
    assert (folder / "old.quantir").read_bytes() == path.read_bytes()
    quantir("upgrade old.quantir")
    old = archive.read(path)
    for new in (archive.read(folder / name) for name in ("old.quantir", "new.quantir")):
        assert (new.version, new.signature) == (archive.VERSION, old.signature)
        assert new.program.levels == old.program.levels
        assert new.program.weights.tobytes() == old.program.weights.tobytes()
    assert "has the current format" in quantir("upgrade old.quantir").out
