"""Between a caller's nested arguments and results, and the flat tensors of compiled code."""

from __future__ import annotations

import contextlib
import importlib
import sys
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from quantir.errors import InputError
from quantir.runtime.signature import Signature, Tree
from quantir.runtime.tensors import from_pairs, to_pairs

_LEAVES = ("tensor", "scalar")
_CLASSES: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()


class Record(dict[str | int, Any]):
    """Stands in for a result whose class is not loaded. Read its fields by name, attribute or position."""

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, int | slice) and (isinstance(key, slice) or key not in self):
            return tuple(self.values())[key]
        return super().__getitem__(key)

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


def class_name(cls: type) -> str:
    """The value of an "object" tree. The class is remembered, since a local one cannot be found by name."""
    name = f"{cls.__module__}:{cls.__qualname__}"
    _CLASSES[name] = cls
    return name


class Parameters:
    """Binds a call's arguments as the model's own function would."""

    def __init__(self, signature: Signature) -> None:
        flat = tuple(spec.name for spec in signature.given)
        tree = signature.arguments or Tree("dict", (Tree("tensor"),) * len(flat), flat)
        self.names, self.trees = tuple(map(str, tree.keys)), tree.children
        self._positional = self.names if signature.positional is None else signature.positional
        self._in_order = self._positional[: len(self.names)] == self.names
        self._nested = any(child.kind not in _LEAVES for child in self.trees)
        self._left_out = dict.fromkeys(default.name for default in signature.defaults)

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Any]:
        """The values at the tensor and scalar leaves of the arguments. An optional one may be None."""
        if kwargs or len(args) != len(self.names) or not self._in_order:
            args = self._bind(args, kwargs)
        if not self._nested:
            return args
        leaves: list[Any] = []
        for name, tree, value in zip(self.names, self.trees, args, strict=True):
            _flatten(tree, value, name, leaves)
        return leaves

    def _bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        by_position = dict(zip(self._positional, args, strict=False))
        given = {**self._left_out, **by_position, **kwargs}
        if len(args) > len(self._positional):
            problem = f"It was given {len(args)} by position, and takes {len(self._positional)} that way."
        elif twice := [name for name in kwargs if name in by_position]:
            problem = f"`{twice[0]}` was given twice."
        elif unknown := [name for name in given if name not in self.names]:
            problem = f"It was not compiled with `{unknown[0]}`."
        elif missing := [name for name in self.names if name not in given]:
            problem = f"`{missing[0]}` is missing."
        else:
            return [given[name] for name in self.names]
        count = "1 input" if len(self.names) == 1 else f"{len(self.names)} inputs"
        raise InputError(f"The model takes {count} ({', '.join(self.names)}). {problem}")


def unflatten(tree: Tree, leaves: Iterator[Any], may_import: bool = False) -> Any:
    """Put tensors back in their nesting. An object's module is imported only if `may_import` is set."""
    if tree.kind == "tensor":
        return next(leaves)
    if tree.kind == "scalar":
        return next(leaves).item()
    if tree.kind == "complex":
        return from_pairs(next(leaves))
    if tree.kind == "constant":
        return tree.value
    children = [unflatten(child, leaves, may_import) for child in tree.children]
    if tree.kind in ("tuple", "list"):
        return tuple(children) if tree.kind == "tuple" else children
    fields: dict[Any, Any] = dict(zip(tree.keys, children, strict=True))
    return fields if tree.kind == "dict" else _construct(_find_class(tree.value, may_import), fields)


def _flatten(tree: Tree, value: Any, path: str, leaves: list[Any]) -> None:
    if tree.kind in _LEAVES:
        leaves.append(value)
    elif tree.kind == "complex":
        leaves.append(to_pairs(value, path, tree.value))
    elif tree.kind == "constant":
        if not _is_constant(value, tree.value):
            found = repr(value) if isinstance(value, int | float | str | None) else type(value).__name__
            raise InputError(
                f"Input `{path}` is {found}, but it was fixed at {tree.value!r} when the model was compiled. "
                "Compile the model again for the new value."
            )
    else:
        keys = tree.keys or range(len(tree.children))
        for key, child, item in zip(keys, tree.children, _children(tree, value, path), strict=True):
            _flatten(child, item, f"{path}[{key!r}]", leaves)


def _is_constant(value: Any, constant: Any) -> bool:
    if value is constant:
        return True
    # 2 and 2.0 promote differently, and only their text tells 0.0 from -0.0 and equates NaNs.
    return isinstance(value, type(constant)) and repr(type(constant)(value)) == repr(constant)


def _children(tree: Tree, value: Any, path: str) -> Sequence[Any]:
    if tree.kind in ("tuple", "list"):
        if isinstance(value, tuple | list) and len(value) == len(tree.children):
            return value
        expected = f"a {tree.kind} of {len(tree.children)}"
    else:
        if isinstance(value, Mapping):
            if value.keys() == set(tree.keys):
                return [value[key] for key in tree.keys]
        elif tree.kind == "object" and all(hasattr(value, str(key)) for key in tree.keys):
            return [getattr(value, str(key)) for key in tree.keys]
        expected = (
            f"a {'dict' if tree.kind == 'dict' else tree.value.partition(':')[2]} with {list(tree.keys)}"
        )
    found = type(value).__name__
    if isinstance(value, Mapping | tuple | list):
        found += f" with {list(value)}" if isinstance(value, Mapping) else f" of {len(value)}"
    raise InputError(f"Input `{path}` is a {found}, but the model takes {expected}.")


def _find_class(name: str, may_import: bool) -> Any:
    if name in _CLASSES:
        return _CLASSES[name]
    module, _, qualname = name.partition(":")
    if may_import and module not in sys.modules:
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
    found: Any = sys.modules.get(module)
    for attribute in qualname.split("."):
        found = getattr(found, attribute, None)
    return found if isinstance(found, type) else Record


def _construct(cls: Any, fields: dict[Any, Any]) -> Any:
    if hasattr(cls, "n_sequence_fields"):  # A struct sequence, such as the result of torch.max.
        return cls(tuple(fields.values()))
    if issubclass(cls, dict) and not hasattr(cls, "__dataclass_fields__"):
        mapping = cls()
        mapping.update(fields)
        return mapping
    return cls(**fields)
