"""Looking at optional packages without importing them."""

import sys
from types import ModuleType

from quantir.extras import is_instance
from quantir.runtime.tensors import is_torch


def test_a_module_that_another_thread_is_still_importing_has_no_instances(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "torch", ModuleType("torch"))
        answers = is_instance(1, "torch", "Tensor"), is_torch(1)
    assert answers == (False, False)
