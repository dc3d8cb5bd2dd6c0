"""Random quantized graphs compile to integer contractions and equal eager PyTorch bit for bit."""

import pytest
import torch

import quantir
from test.passes.random_graphs import RandomGraph

QUICK, THOROUGH = range(6), range(6, 200)
SEEDS = [*QUICK, *(pytest.param(seed, marks=pytest.mark.slow) for seed in THOROUGH)]


@pytest.mark.parametrize("seed", SEEDS)
def test_random_graph_equals_eager(seed):
    graph = RandomGraph(seed)
    inputs = [graph.example]
    dynamic_shapes = None
    if seed % 3 == 0:
        dynamic_shapes = ({0: torch.export.Dim.DYNAMIC},)
        inputs.append(graph.make_input((5, *graph.example.shape[1:])))

    compiled = quantir.compile(graph, (graph.example,), dynamic_shapes=dynamic_shapes, cache=False)

    assert [each.integer for each in compiled.report().contractions] == [True] * graph.contractions
    for x in inputs:
        torch.testing.assert_close(compiled(x), graph(x), rtol=0, atol=0)
