"""Prints how many of the node tests pass: `python -m e2e_tests.outside.onnx_node.coverage`.

It counts the tests and the expected failures. A run of the `onnx-node` configuration checks those.
"""

from collections import defaultdict

import onnx

from .node_tests import as_array, has_tensors_only, node_tests
from .xfails import XFAILS

_LEFT_OUT_DOMAINS = ("ai.onnx.ml", "ai.onnx.preview.training")


def is_counted(name):
    """Whether a test has numeric tensors only, and is not expanded, of training or of ai.onnx.ml."""
    test = node_tests()[name]
    if "_expanded" in name or "training" in name or not has_tensors_only(name):
        return False
    numeric = all(as_array(value).dtype.kind not in "OSU" for values in test.data_sets[0] for value in values)
    return numeric and not any(node.domain in _LEFT_OUT_DOMAINS for node in test.model.graph.node)


def _summarize(what, names):
    failing = defaultdict(list)
    for name in names:
        if name in XFAILS:
            failing[XFAILS[name].stage, XFAILS[name].why].append(name)
    passing = len(names) - sum(map(len, failing.values()))
    print(f"{passing:,} of {len(names):,} {what} pass: {passing / len(names):.1%}.")
    for (stage, why), group in sorted(failing.items(), key=lambda item: -len(item[1])):
        print(f"{len(group):5}  {'differ' if stage == 'compare' else 'refused':7}  {why}")


def main():
    _summarize(f"node tests of onnx {onnx.__version__}", list(node_tests()))
    print()
    _summarize(
        "with numeric tensors, without training, _expanded and ai.onnx.ml,",
        list(filter(is_counted, node_tests())),
    )


if __name__ == "__main__":
    main()
