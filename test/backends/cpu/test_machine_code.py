"""Each distinct kernel is compiled once, on any number of threads, and is kept by its text."""

import pytest
import torch

import quantir
from e2e_tests.builders import Fn
from quantir.api import cache
from quantir.backends.cpu import CpuOptions, compile_module
from quantir.backends.cpu.codegen import machine_code
from quantir.runtime.objects import split_objects
from test.backends.cpu.formulas import lowered, whole

X = whole(24, 32)


@pytest.fixture
def compiled_functions(monkeypatch):
    """Grows by one for each function that reaches LLVM."""
    jobs, run = [], machine_code._Job.run
    monkeypatch.setattr(machine_code._Job, "run", lambda job: (jobs.append(None), run(job))[1])
    return jobs


def compile_and_check(seed, **options):
    weight = whole(32, 16, seed=seed)
    model = Fn(lambda m, x: (x @ weight).amax(0))
    compiled = quantir.compile(model, (X,), **options)
    assert torch.equal(compiled(X), model(X))
    return compiled


def test_a_model_with_other_weights_finds_its_kernels_in_the_cache(tmp_path, compiled_functions):
    first = compile_and_check(1, cache=tmp_path)
    count = len(compiled_functions)
    assert count == len(list(tmp_path.glob("*.kernel"))) == len(list(split_objects(first.program.code))) > 1
    assert compile_and_check(2, cache=tmp_path).program.code == first.program.code
    assert len(compiled_functions) == count

    damaged = next(tmp_path.glob("*.kernel"))
    damaged.write_bytes(damaged.read_bytes()[:-1] + b"?")
    compile_and_check(3, cache=tmp_path)
    assert len(compiled_functions) == count + 1
    compile_and_check(1, cache=tmp_path, target="portable")
    assert len(compiled_functions) > count + 2


def test_no_kernel_is_written_when_the_cache_is_off(tmp_path, monkeypatch):
    monkeypatch.setenv("QUANTIR_CACHE_DIR", str(tmp_path))
    compile_and_check(1, cache=False)
    assert not list(tmp_path.iterdir())


def test_cached_kernels_are_bounded_in_size_and_in_number(tmp_path, monkeypatch):
    kernels = {str(number): bytes(68) for number in range(9)}
    cache.Cache(tmp_path, limit_bytes=500).put_kernels(kernels)
    assert len(list(tmp_path.iterdir())) == 5
    monkeypatch.setattr(cache, "_MOST_KERNELS", 3)
    cache.Cache(tmp_path, limit_bytes=1 << 20).put_kernels(kernels)
    assert len(list(tmp_path.iterdir())) == 3


def test_a_failure_on_a_worker_reaches_the_caller(monkeypatch):
    monkeypatch.setattr(machine_code._Job, "run", lambda job: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        compile_module(*lowered(torch.relu, X), CpuOptions(threads=2))
