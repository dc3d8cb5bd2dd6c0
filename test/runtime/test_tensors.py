import ml_dtypes
import numpy as np
import pytest
import torch

import quantir
from quantir.runtime.signature import TensorSpec
from quantir.runtime.tensors import check_input, finish_output, to_numpy, to_torch
from test.runtime.probes import probe

VALUES = np.arange(6)
SHIFTED_BYTES = bytearray(b"\0" + VALUES.tobytes())


@pytest.mark.parametrize(
    "x",
    [
        np.repeat(VALUES, 2)[::2],
        VALUES[::-1].copy()[::-1],
        np.frombuffer(VALUES.tobytes(), np.int64),
        np.frombuffer(SHIFTED_BYTES, np.int64, offset=1),
        VALUES.astype(">i8"),
        VALUES.view(np.memmap),
        torch.arange(6).repeat_interleave(2)[::2],
        torch.arange(-2, 6)[2:],
        torch.frombuffer(SHIFTED_BYTES, dtype=torch.int64, offset=1),
        torch._neg_view(-torch.arange(6)),
        torch.nn.Parameter(torch.arange(6), requires_grad=False),
    ],
    ids=lambda x: type(x).__name__,
)
def test_any_layout_gives_the_same_answer_in_the_callers_kind_of_tensor(x):
    (y,) = probe("count")(x)
    assert type(y) is (torch.Tensor if isinstance(x, torch.Tensor) else np.ndarray)
    assert y.tolist() == [3, 4, 5, 6, 7, 8]


@pytest.mark.parametrize("x", [VALUES, torch.arange(6)])
def test_contiguous_inputs_are_not_copied(x):
    assert check_input(x, TensorSpec("x", "int64", (6,))) is x


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: VALUES.astype(np.int32), "`x` has dtype int32, but the model was compiled for int64"),
        (lambda: torch.zeros(6), "has dtype float32"),
        (lambda: np.array(["a"]), "has dtype"),
        (lambda: [1, 2], "of type list"),
        (lambda: None, "of type NoneType"),
        (lambda: torch.arange(6).to("meta"), "no dense data"),
        (lambda: torch.arange(6).to_sparse(), "no dense data"),
        (lambda: torch.nested.nested_tensor([torch.arange(2), torch.arange(3)]), "no dense data"),
    ],
)
def test_other_values_are_refused(make, message):
    with pytest.raises(quantir.InputError, match=message):
        probe("count")(make())


def test_a_python_number_stands_for_a_scalar_that_holds_it():
    assert check_input(3, TensorSpec("x", "float32", ())).dtype == np.float32
    for value in (1.5, 300):
        with pytest.raises(quantir.InputError):
            check_input(value, TensorSpec("x", "int8", ()))


def test_four_bit_codes_cross_sign_extended():
    spec, codes = TensorSpec("q", "int4", (4,)), np.array([-8, -1, 0, 7], ml_dtypes.int4)
    widened = check_input(codes, spec)
    assert widened.tobytes() == np.array([-8, -1, 0, 7], np.int8).tobytes()
    assert finish_output(widened.view(np.uint8), spec, as_torch=False).tobytes() == codes.tobytes()


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float16, torch.uint16, torch.bool]
)
@pytest.mark.parametrize("values", [[0, 1, 6], 2, []])
def test_torch_and_numpy_exchange_every_dtype(dtype, values):
    tensor = torch.tensor(values, dtype=torch.float32).to(dtype)
    array = to_numpy(tensor)
    assert (f"torch.{array.dtype.name}", array.tolist()) == (str(dtype), tensor.tolist())
    assert (to_torch(array).dtype, to_torch(array).tolist()) == (dtype, tensor.tolist())
