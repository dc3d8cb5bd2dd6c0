"""What a session tells about its model, under ONNX Runtime's names, as data that survives JSON."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace

from quantir.runtime.signature import Dim, Signature, TensorSpec

NO_VERSION = 2**63 - 1
"""ONNX Runtime's value for a model that has none."""

_ONNX_NAMES = {
    "float32": "float",
    "float64": "double",
    "float4_e2m1fn": "float4e2m1",
    "float6_e2m3fn": "float6e2m3",
    "float6_e3m2fn": "float6e3m2",
    "float8_e8m0fnu": "float8e8m0",
}


@dataclass
class NodeArg:
    """An input or output. `type` is such as "tensor(float)". `shape` is empty if the rank is unknown."""

    name: str
    type: str
    shape: list[Dim]


@dataclass
class ModelMetadata:
    producer_name: str = ""
    graph_name: str = ""
    domain: str = ""
    description: str = ""
    graph_description: str = ""
    version: int = NO_VERSION
    custom_metadata_map: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Port:
    """An input or output as the model declares it. `shape` is None if the rank is unknown.

    A call may leave out an input that is `optional`, or that is an `initializer`. `unrelated` lists the
    axes whose name is a placeholder such as "?", and so does not make them equal to others of that name.
    """

    name: str
    dtype: str
    shape: list[Dim] | None
    unrelated: list[int] = field(default_factory=list)
    optional: bool = False
    initializer: bool = False

    @property
    def dims(self) -> tuple[Dim, ...]:
        return tuple(None if axis in self.unrelated else dim for axis, dim in enumerate(self.shape or ()))

    def node_arg(self) -> NodeArg:
        tensor = f"tensor({_ONNX_NAMES.get(self.dtype, self.dtype.replace('_', ''))})"
        return NodeArg(self.name, f"optional({tensor})" if self.optional else tensor, list(self.shape or ()))

    def __str__(self) -> str:
        return str(TensorSpec(self.name, self.dtype, tuple(self.shape))) if self.shape else self.dtype


@dataclass(frozen=True)
class Description:
    inputs: list[Port]
    outputs: list[Port]
    metadata: ModelMetadata

    @staticmethod
    def of_signature(signature: Signature) -> Description:
        optional = {default.name for default in signature.defaults}
        inputs = [Port(s.name, s.dtype, list(s.shape), optional=s.name in optional) for s in signature.given]
        outputs = [Port(spec.name, spec.dtype, list(spec.shape)) for spec in signature.returned]
        return Description(inputs, outputs, ModelMetadata(graph_name=signature.name))

    @staticmethod
    def decode(data: bytes) -> Description:
        fields = json.loads(data)
        inputs, outputs = ([Port(**port) for port in fields[key]] for key in ("inputs", "outputs"))
        return Description(inputs, outputs, ModelMetadata(**fields["metadata"]))

    def encode(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    def with_inferred_outputs(self, signature: Signature) -> Description:
        """Merge the declared shapes with those that compiling found, as ONNX Runtime does with its own."""
        declared = {port.name: port.dims for port in self.inputs}
        names = {
            symbol: dim
            for spec in signature.given
            for symbol, dim in zip(spec.shape, declared[spec.name], strict=True)
            if isinstance(symbol, str)
        }
        pairs = zip(self.outputs, signature.returned, strict=True)
        outputs = [replace(port, dtype=s.dtype, shape=_merged(port.shape, s, names)) for port, s in pairs]
        return replace(self, outputs=outputs)


def _merged(declared: list[Dim] | None, spec: TensorSpec, names: Mapping[str, Dim]) -> list[Dim] | None:
    """A size comes before a name, and a declared name before an inferred one. What conflicts is unknown."""

    def merge(stated: Dim, found: Dim) -> Dim:
        if isinstance(found, int):
            return None if isinstance(stated, int) and stated != found else found
        return found if stated is None else stated

    inferred = [names.get(dim) if isinstance(dim, str) else dim for dim in spec.shape]
    if declared is None:
        return inferred
    return list(map(merge, declared, inferred)) if len(declared) == len(inferred) else None
