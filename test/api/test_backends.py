"""A back end is one row of the registry."""

import dataclasses

import numpy as np
import pytest

import quantir
from quantir.cli.main import main
from quantir.runtime.backends import BACKENDS

DOUBLE = """
func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %0 = linalg.add ins(%x, %x : tensor<4xf32>, tensor<4xf32>) outs(%x : tensor<4xf32>) -> tensor<4xf32>
  return %0 : tensor<4xf32>
}
"""


def test_a_new_row_compiles_loads_prints_and_is_listed(tmp_path, monkeypatch, capsys):
    cpu = BACKENDS["cpu"]
    npu = dataclasses.replace(
        cpu,
        name="npu",
        compile=lambda *arguments: dataclasses.replace(cpu.compile(*arguments), backend="npu"),
        emitters={"microcode": lambda module, signature, options: f"microcode for {options.backend}"},
        devices=lambda: ["the only NPU"],
        why_not_here=lambda program: "needs a newer NPU",
        times_kernels=False,
    )
    monkeypatch.setitem(BACKENDS, "npu", npu)
    source, saved = tmp_path / "double.mlir", tmp_path / "double.quantir"
    source.write_text(DOUBLE)

    quantir.compile(source, backend="npu", cache=False).save(saved)
    loaded = quantir.load(saved)
    assert loaded(np.arange(4, dtype=np.float32))[0].tolist() == [0, 2, 4, 6]
    with pytest.raises(quantir.UnsupportedError, match="This one is for npu"):
        loaded.profile()

    assert main(["compile", str(source), "--backend=npu", "--emit=microcode"]) == 0
    assert main(["inspect", str(saved)]) == 0
    assert main(["devices"]) == 0
    printed = capsys.readouterr().out
    for expected in ("microcode for npu", "which needs a newer NPU", "the only NPU"):
        assert expected in printed

    assert main(["compile", str(source), "--emit=microcode"]) != 0
    assert "The cpu back end prints assembly" in capsys.readouterr().err
