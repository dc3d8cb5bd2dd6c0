"""Looking at optional packages without importing them."""

import subprocess
import sys
from types import ModuleType

from quantir.extras import _EXTRA_OF_PACKAGE, is_instance
from quantir.runtime.tensors import is_torch


def test_a_module_that_another_thread_is_still_importing_has_no_instances(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "torch", ModuleType("torch"))
        answers = is_instance(1, "torch", "Tensor"), is_torch(1)
    assert answers == (False, False)


def test_what_serves_pytorch_models_imports_without_any_extra():
    code = f"""
import sys
sys.modules.update(dict.fromkeys({list(_EXTRA_OF_PACKAGE)}))
from quantir import compare, compile, load, quantize
"""
    subprocess.run([sys.executable, "-c", code], check=True)
