"""`python -m e2e_tests.pytorch_page` writes docs/pytorch-ops.md from the importer's rules and the cases."""

import importlib
import textwrap
from pathlib import Path

from quantir.frontend.torch.rules import FAMILIES

from .framework import discover

PAGE = Path(__file__).parent.parent / "docs" / "pytorch-ops.md"

FLOWS = {
    "qat": "Quantization-aware training",
    "pt2e": "PT2E",
    "torchao_configs": "torchao",
    "torch_ao": "Converted torch.ao models",
    "float8": "Float8",
    "model_families": "Model families",
    "ordinary_ops": "Ordinary ops",
}

_INTRODUCTION = """\
# Supported PyTorch ops and flows

`python -m e2e_tests.pytorch_page` generates this page, and a test keeps it current.
[PyTorch models](pytorch.md) explains how to use each flow.

## Flows

Each row is a case of the [conformance suite](conformance.md), which compares results with eager mode.
"Integer" says how many of its matmuls and convolutions the case requires to run on integer kernels.
"""

_OPS = """\
## Ops

These ops have rules of their own, in the overloads that `torch.export` produces. An op also compiles if it
is the in-place form of one of them, if PyTorch decomposes it into them (as it does `silu`, `einsum`,
`interpolate` and `gru`), or if all of its operands are small constants. Any other op is reported by name.
"""


def _sentence(docstring):
    return " ".join(docstring.split())


def _flows():
    cases = discover().values()
    for family, title in FLOWS.items():
        yield f"### {title}\n"
        yield _sentence(importlib.import_module(f"e2e_tests.cases.{family}").__doc__) + "\n"
        yield "| Case | What it shows | Integer |\n|---|---|---|"
        for case in cases:
            if case.family == family:
                integer = "all" if case.integer is True else case.integer or ""
                yield f"| `{case.name}` | {_sentence(case.build.__doc__)} | {integer} |"
        yield ""


def _ops():
    for family in FAMILIES:
        names = {".".join(name.split(".")[:2]).removeprefix("aten.") for name in family.by_name}
        listed = ", ".join(f"`{name}`" for name in sorted(names, key=lambda name: (name.strip("_"), name)))
        yield f"### {family.title}\n\n{textwrap.fill(listed, 110)}\n"


def render():
    return "\n".join([_INTRODUCTION, *_flows(), _OPS, *_ops()])


if __name__ == "__main__":
    PAGE.write_text(render())
