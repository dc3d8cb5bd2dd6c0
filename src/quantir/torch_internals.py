"""Every private name of PyTorch that Quantir uses, so that there is one file to check against a new release.

Each one is here because PyTorch has no public equivalent. Ruff refuses such names in any other module.
Importing this costs no more than importing torch: what needs TorchDynamo, SymPy or torchao imports it when
it is called.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import nn
from torch._C import DisableTorchFunction as DisableTorchFunction
from torch._C import DispatchKey
from torch._decomp import decomposition_table as decomposition_table
from torch._dispatch.python import enable_python_dispatcher as enable_python_dispatcher
from torch._guards import TracingContext as TracingContext
from torch._guards import detect_fake_mode as detect_fake_mode
from torch._higher_order_ops.wrap import wrap_with_autocast as wrap_with_autocast
from torch._ops import HigherOrderOperator as HigherOrderOperator
from torch._ops import OpOverload as OpOverload
from torch._ops import OpOverloadPacket as OpOverloadPacket
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes
from torch._prims_common import type_to_dtype as type_to_dtype
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
from torch.export import ExportedProgram, dynamic_shapes
from torch.nn.utils import stateless
from torch.utils import _python_dispatch, _pytree

pytree = _pytree
TorchDispatchMode = _python_dispatch.TorchDispatchMode
is_traceable_wrapper_subclass = _python_dispatch.is_traceable_wrapper_subclass
without_dispatch_modes = _python_dispatch._disable_current_modes
without_dispatch = torch._C._DisableTorchDispatch
quantized_from_codes = torch._make_per_tensor_quantized_tensor
assume = torch._check
with_tensors = stateless._reparametrize_module
qualified_name = torch.fx.node._get_qualified_name
Convolution = nn.modules.conv._ConvNd
QuantizableLSTMDirection = torch.ao.nn.quantizable.modules.rnn._LSTMSingleLayer
FusedModule = torch.ao.nn.intrinsic._FusedModule


def write_count(tensor: torch.Tensor) -> int:
    """How often the tensor, or a view of it, was written in place. Inference mode does not count."""
    return 0 if tensor.is_inference() else tensor._version


# Operators and the dispatcher


def schema(op: OpOverload) -> Any:
    """The names, types, defaults and aliasing of the op's arguments."""
    return op._schema


def is_composite(op: OpOverload) -> bool:
    """Whether PyTorch defines the op in terms of others, which `op.decompose` calls."""
    return bool(op._can_decompose())


@contextmanager
def untraced() -> Iterator[None]:
    """Inside, ops run on real tensors and leave no trace, though a model is being exported."""
    with DisableTorchFunction(), without_dispatch_modes():
        yield


def has_kernel(name: str, dispatch_key: str | None = None) -> bool:
    """Whether the dispatcher has a kernel for an op such as "aten::add.Tensor", under that key or any."""
    if dispatch_key is None:
        return torch._C._dispatch_has_kernel(name)
    return torch._C._dispatch_has_kernel_for_dispatch_key(name, dispatch_key)


def common_dtype(*operands: Any) -> torch.dtype:
    """What `torch.result_type` gives, for any number of operands, of which some may be symbolic."""
    return elementwise_dtypes(*operands, type_promotion_kind=ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT)[1]


@contextmanager
def decomposing_at_autograd(ops: Iterable[OpOverload]) -> Iterator[None]:
    """Decompose the composites among `ops` at the autograd key, which directly follows autocast's."""
    key, composite = DispatchKey.AutogradCPU, DispatchKey.CompositeImplicitAutograd
    changed = [op for op in ops if is_composite(op) and key not in op.py_kernels]
    for op in changed:
        op.py_impl(key)(op.py_kernels.get(composite, functools.partial(op._op_dk, composite)))
    try:
        yield
    finally:
        for op in changed:
            del op.py_kernels[key]
            op._dispatch_cache.clear()


def register_quantized_decomposed_ops() -> None:
    """A saved program or MLIR text may name them before anything else has imported them."""
    importlib.import_module("torch.ao.quantization.fx._decomposed")


def torchao_code_range(dtype: object) -> tuple[int, int]:
    """The lowest and highest code of an integer dtype, those narrower than a byte included."""
    from torchao.quantization.quant_primitives import _DTYPE_TO_QVALUE_BOUNDS

    low, high = _DTYPE_TO_QVALUE_BOUNDS[dtype]
    return low, high


# Modules and tensors


def copy_members(copy: nn.Module, convert: Callable[[Any], Any]) -> None:
    """Give a shallow copy of a module its own dicts of parameters, buffers and children, each converted."""
    state = vars(copy)
    for table in ("_parameters", "_buffers", "_modules"):
        state[table] = {name: convert(value) for name, value in state[table].items()}
    state["_non_persistent_buffers_set"] = set(state["_non_persistent_buffers_set"])


def unwrap_compiled(module: Any) -> Any:
    """The module inside a `torch.compile` wrapper. Anything else is returned as it is."""
    return getattr(module, "_orig_mod", module)


def is_initialized(fake_quantizer: nn.Module) -> bool:
    """False for a learnable fake quantizer of torchao that will take its parameters from its next input."""
    return getattr(fake_quantizer, "_initialized", True)


def explicit_padding(convolution: Convolution) -> list[int]:
    """The convolution's padding as `F.pad` takes it, with "same" worked out."""
    return list(convolution._reversed_padding_repeated_twice)


def script_class_name(value: torch.ScriptObject) -> str:
    """Such as "quantized.LinearPackedParamsBase"."""
    return str(value._type().qualified_name()).removeprefix("__torch__.torch.classes.")


def is_packed_by_fbgemm(transposed_convolution: torch.ScriptObject) -> bool:
    """A packed weight names its engine only in errors, such as the one for an input of 32-bit codes."""
    codes = quantized_from_codes(torch.zeros(1, 1, 1, 1, dtype=torch.int32), 1.0, 0)
    try:
        torch.ops.quantized.conv_transpose2d(codes, transposed_convolution, 1.0, 0)
    except RuntimeError as error:
        return "FBGEMM" in str(error)
    return False


def version(tensor: torch.Tensor) -> int:
    """A counter that in-place ops increase."""
    return tensor._version


# Export and symbolic sizes


def positional_count(exported: torch.fx.GraphModule) -> int:
    """How many arguments the result of `ExportedProgram.module()` takes by position."""
    count: int = exported._in_spec.child(0).num_children
    return count


def guard_sources(program: ExportedProgram) -> Sequence[str]:
    """The conditions on input sizes that a program loaded from a file has, as Python source."""
    return getattr(program, "_guards_code", None) or ()


def scan(
    step: Callable[..., Any],
    carried: Sequence[torch.Tensor],
    inputs: torch.Tensor,
    others: Sequence[torch.Tensor] = (),
) -> Sequence[torch.Tensor]:
    """The op `scan` in an export, for a `step` that TorchDynamo cannot trace. It may read real tensors.

    Its arguments are the carried tensors, a row of `inputs`, and `others`.
    """
    from torch._higher_order_ops.utils import reenter_make_fx
    from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

    with disable_proxy_modes_tracing():
        body = reenter_make_fx(step)(*(each.clone() for each in (*carried, inputs[0], *others)))
    constants: list[torch.Tensor] = []
    for node in body.graph.find_nodes(op="get_attr"):
        with body.graph.inserting_after(body.graph.find_nodes(op="placeholder")[-1]):
            node.replace_all_uses_with(body.graph.placeholder(f"constant_{len(constants)}"))
        constants.append(getattr(body, node.target).detach())  # That makes it a traced tensor.
        body.graph.erase_node(node)
    body.recompile()
    return torch.ops.higher_order.scan(body, list(carried), [inputs], (*others, *constants))


def visit_dynamic_shapes(
    visit: Callable[[Any, Any], None], model: nn.Module, args: Any, kwargs: Any, shapes: Any
) -> None:
    """Call `visit` with each example input and its entry in `shapes`, paired as `torch.export` pairs them."""
    named = dynamic_shapes._combine_args(model, args, kwargs)
    inputs = named if isinstance(shapes, dict) else type(shapes)(named.values())
    dynamic_shapes._tree_map_with_path(lambda _, *pair: visit(*pair), inputs, shapes, tree_name="inputs")


def size_oblivious() -> AbstractContextManager[object]:
    """Inside, shape functions do not specialize on whether a symbolic size is 0 or 1."""
    return torch.fx.experimental._config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined]


def original_expression(size: torch.SymInt) -> Any:
    """The size's SymPy expression as it was made. `size.node.expr` substitutes what was learned since."""
    return size.node._expr


def evaluate_expression(expression: Any, values: Mapping[Any, Any]) -> Any:
    """A SymPy expression, computed with Python's operators on the values of its symbols."""
    from torch.utils._sympy.interp import sympy_interp
    from torch.utils._sympy.reference import PythonReferenceAnalysis

    return sympy_interp(PythonReferenceAnalysis, values, expression)  # type: ignore[arg-type]


def value_range(lower: Any, upper: Any) -> Any:
    """An entry for `ShapeEnv.var_to_range`."""
    from torch.utils._sympy.value_ranges import ValueRanges

    return ValueRanges(lower, upper)


def constant_source() -> Any:
    """The class that gives a `ShapeEnv` a symbol's origin as a plain name."""
    from torch._dynamo.source import ConstantSource

    return ConstantSource


# TorchDynamo


def compile_lock() -> AbstractContextManager[object]:
    """The lock that TorchDynamo holds while it traces."""
    from torch._dynamo.convert_frame import compile_lock

    return compile_lock


def aot_autograd(compiler: Callable[..., Any]) -> Callable[..., Callable[..., Any]]:
    """A `torch.compile` back end that hands `compiler` a pure ATen graph."""
    from torch._dynamo.backends.common import aot_autograd

    return aot_autograd(fw_compiler=compiler)


def trace_stock_fake_quantizers() -> None:
    """TorchDynamo skips most of `torch.ao`, so a model from `prepare_qat` would reach no back end.

    It has no switch for one module, so this edits its lists, for the whole process. A fake quantizer's flags
    break the graph, and the legacy list is the one that has the code after a break traced too.
    """
    from torch._dynamo import trace_rules

    package = "torch.ao.quantization"
    trace_rules.LEGACY_MOD_INLINELIST |= {f"{package}.fake_quantize", f"{package}._learnable_fake_quantize"}
    trace_rules.MOD_INLINELIST.update([f"{package}.quantize"])  # type: ignore[attr-defined]
    trace_rules.get_legacy_mod_inlinelist.cache_clear()
    trace_rules.get_mod_inlinelist.cache_clear()
