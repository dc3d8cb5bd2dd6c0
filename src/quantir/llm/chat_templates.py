"""Running a model's chat template as transformers does, without importing transformers.

A template is a stranger's program. It runs in Jinja's sandbox, and sees only copies made of JSON's types.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import numpy as np
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.utils import Namespace

_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


class _GenerationTag(Extension):
    """`{% generation %}` marks the model's own words, for training. Here it is only a scope."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        line = parser.stream.expect("name").lineno
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), True), lineno=line)


class _Dictionaries:
    """Stands for `dict`, without the class's other attributes."""

    __call__: Any = staticmethod(dict)
    fromkeys = staticmethod(dict.fromkeys)


class _PublicNamespace(Namespace):
    """Python would take an attribute such as `__class__` for one of its own."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        Namespace.__init__(self)
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace's attribute cannot begin with an underscore, as {name!r} does")
        Namespace.__setitem__(self, name, value)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes for HTML, and sorts."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


@functools.lru_cache(maxsize=16)
def _compile(template: str) -> jinja2.Template:
    extensions: list[Any] = ["jinja2.ext.loopcontrols", _GenerationTag]
    sandbox = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    sandbox.filters["tojson"] = _to_json
    functions = {
        "dict": _Dictionaries(),
        "namespace": _PublicNamespace,
        "raise_exception": _refuse,
        "strftime_now": lambda format: datetime.now().strftime(format),
    }
    return sandbox.from_string(template, functions)


def _inert(value: Any) -> Any:
    """A copy with no object in it whose methods a template could call."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, Mapping):
        return {_inert(key): _inert(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_inert, value))
    if isinstance(value, str):
        return "".join([*value])
    if isinstance(value, int | float | None):
        return json.loads(json.dumps(value))
    return f"<{type(value).__name__}>"


def _message(given: Mapping[str, Any]) -> dict[str, Any]:
    """Templates expect no key to be None, and look for the model's reasoning under one of two names."""
    message = {key: value for key, value in _inert(given).items() if value is not None}
    if found := [message[key] for key in _REASONING_KEYS if key in message]:
        return {"thinking": found[0]} | message | {"reasoning_content": found[0]}
    return message


def render(template: str, messages: Iterable[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
    given = {"tools": None, "documents": None} | _inert(variables)
    return _compile(template).render(given, messages=[_message(each) for each in messages])
