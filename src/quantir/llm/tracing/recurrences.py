"""Lets a recurrent layer read a prompt of any length, with the code that it has for one token.

Its code for several tokens works in chunks, and unrolls Python loops over them. Here a scan takes the tokens
one at a time. The linear layers before and after the recurrence stay outside it, so their weights are read
once for all tokens.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from torch import Tensor, nn

from quantir.frontend.huggingface.layers import QuantizedLinear
from quantir.frontend.torch.inline_scans import scan
from quantir.llm.tracing.past import Past, StateIsClosed, current_past
from quantir.llm.tracing.rolling import give_role
from quantir.torch_internals import pytree

_LinearHook = Callable[[nn.Module, tuple[Tensor], Tensor], Tensor | None]


@contextmanager
def finding_mixers(model: nn.Module) -> Iterator[dict[str, int]]:
    """Notes the innermost modules that use a recurrent state: each one's name, and its layer in the cache."""
    mixers: dict[str, int] = {}
    marks: list[int] = []

    def uses() -> list[int]:
        return [] if (past := current_past()) is None else past.recurrences_used

    def leave(name: str, *_: object) -> None:
        mark = marks.pop()
        if own := uses()[mark:]:
            mixers[name] = own[0]
            del uses()[mark:]

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            hooks.enter_context(module.register_forward_pre_hook(lambda *_: marks.append(len(uses()))))
            hooks.enter_context(module.register_forward_hook(functools.partial(leave, name)))
        yield mixers


def scan_tokens_in(model: nn.Module, mixers: dict[str, int]) -> None:
    for name, layer in mixers.items():
        mixer: Any = model.get_submodule(name)
        give_role(mixer, _Mixer)
        mixer.layer_in_cache = layer


class _Mixer(nn.Module):
    layer_in_cache: int

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        forward, (leaves, spec) = super().forward, pytree.tree_flatten((args, kwargs))
        hidden = next(x for x in leaves if isinstance(x, Tensor))
        if (past := current_past()) is None or hidden.shape[1] == 1:
            return forward(*args, **kwargs)

        def run(tokens: Tensor) -> Any:
            args, kwargs = pytree.tree_unflatten([tokens if x is hidden else x for x in leaves], spec)
            return forward(*args, **kwargs)

        early: dict[nn.Module, Tensor] = {}
        with self._watching(lambda at, _, y: early.update({at: y})), past.closed(), suppress(StateIsClosed):
            run(hidden)
        return self._scan(past, run, hidden, early)

    def _scan(
        self, past: Past, run: Callable[[Tensor], Any], hidden: Tensor, early: dict[nn.Module, Tensor]
    ) -> Any:
        """`early` has the results of the linear layers that do not wait for the state."""
        initial = past.lend_all(self.layer_in_cache)
        finish: Callable[[Tensor], Tensor] = nn.Identity()
        others: list[Any] = []
        spec: Any = None

        def step(state: list[Tensor], rows: list[Tensor]) -> tuple[list[Tensor], Tensor]:
            nonlocal finish, others, spec
            token, *results = (row[:, None] for row in rows)
            known, calls = dict(zip(early, results, strict=True)), []

            def on_linear(layer: nn.Module, inputs: tuple[Tensor], y: Tensor) -> Tensor | None:
                calls.append((layer, inputs[0], y))
                return known.get(layer)

            past.lent.update(zip(initial, state, strict=True))
            with self._watching(on_linear):
                (result, *others), spec = pytree.tree_flatten(run(token))
            finish, result = next(((layer, x) for layer, x, y in calls if y is result), (finish, result))
            return [past.lent[site].to(x.dtype) for site, x in initial.items()], result[:, 0]

        stacks = [x.transpose(0, 1) for x in (hidden, *early.values())]
        state, results = scan(step, list(initial.values()), stacks)
        past.lent.update(zip(initial, state, strict=True))
        return pytree.tree_unflatten([finish(results.transpose(0, 1)), *others], spec)

    @contextmanager
    def _watching(self, hook: _LinearHook) -> Iterator[None]:
        with ExitStack() as hooks:
            for layer in self.modules():
                if isinstance(layer, nn.Linear | QuantizedLinear):
                    hooks.enter_context(layer.register_forward_hook(hook))
            yield
