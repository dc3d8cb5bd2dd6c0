import gguf
import numpy as np
import pytest
import torch

from quantir.arithmetic.formats import FORMATS
from quantir.frontend.ggml_layouts import LAYOUTS
from quantir.frontend.huggingface.gguf.blocks import cut
from quantir.frontend.huggingface.weights import NarrowWeight


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize(("rows", "blocks"), [(1, 1), (5, 3), (700, 5)])
def test_random_bytes_stand_for_the_values_that_the_gguf_package_gives(name, rows, blocks):
    kind = gguf.GGMLQuantizationType[name]
    size = gguf.GGML_QUANT_SIZES[kind][1]
    stored = np.random.default_rng(rows).integers(0, 256, (rows, blocks, size), dtype=np.uint8)
    if name.endswith("FP4"):  # A scale of all ones is NaN, which no converter writes and ggml does not test.
        stored[..., :4] %= 255
    stored = stored.reshape(rows, -1)
    with np.errstate(all="ignore"):
        wanted = gguf.quants.dequantize(stored, kind)

    parts = cut(name, torch.from_numpy(stored.copy()))
    parts |= {"scale_scale": torch.ones(())} if name == "NVFP4" else {}
    assert set(parts) == set(dict(FORMATS[name].parts()))
    low, high = FORMATS[name].code_range
    assert low <= int(parts["codes"].min()) <= int(parts["codes"].max()) <= high
    actual = NarrowWeight.of(FORMATS[name], parts)().numpy()
    np.testing.assert_array_equal(actual, wanted)
    if not name.endswith("FP4"):  # ggml reads the negative zero of E2M1 as positive.
        assert (np.signbit(actual) == np.signbit(wanted))[~np.isnan(wanted)].all()
