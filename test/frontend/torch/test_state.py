"""Writes to inputs, buffers and parameters, against eager mode."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import quantir
from e2e_tests.builders import Fn, randn
from e2e_tests.configs.linalg import compile_with_upstream
from e2e_tests.framework import Example
from quantir.api.profile import Machine
from quantir.cli.main import main
from test.frontend.torch.eager import compiled_from


def assert_like_eager_over_calls(model, calls, **options):
    """The results, the inputs and the buffers after each call. The user's model stays as it was."""
    eager, before = copy.deepcopy(model), copy.deepcopy(model.state_dict())
    compiled = quantir.compile(model, calls[0], **options)
    for args in calls:
        ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
        with torch.no_grad():
            torch.testing.assert_close((compiled(*ours), ours), (eager(*theirs), theirs))
        for name, array in compiled.buffers().items():
            path, _, field = name.rpartition(".")
            torch.testing.assert_close(torch.from_numpy(array), getattr(eager.get_submodule(path), field))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    return compiled


def accumulate(total, x):
    total.add_(x)[0] = -1
    return total.sum()


@pytest.fixture(scope="module")
def accumulator():
    return compiled_from(accumulate, torch.zeros(2, 3), torch.zeros(2, 3))


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(2, dtype=torch.int64))
        self.register_buffer("table", torch.arange(5))

    def forward(self, index):
        return self.total.add_(self.table[index]) + 0


@pytest.fixture(scope="module")
def compile_counter(tmp_path_factory):
    program, cache = torch.export.export(Counter(), (torch.tensor([0, 0]),)), tmp_path_factory.mktemp("cache")
    return lambda: quantir.compile(program, cache=cache)


STEP = np.array([1, 2])


@pytest.mark.parametrize("as_array", [False, True])
@pytest.mark.parametrize(
    "view", [lambda x: x[:2, :3], lambda x: x.view(-1)[:6].view(2, 3), lambda x: x.t()[::2, 1:]]
)
def test_a_write_to_an_input_reaches_the_callers_memory(accumulator, view, as_array):
    ours, theirs, x = randn(4, 4), randn(4, 4), randn(2, 3)
    for _ in range(2):
        result = accumulator(view(ours).numpy() if as_array else view(ours), x)
        torch.testing.assert_close((result, ours), (accumulate(view(theirs), x), theirs))


def test_autograd_learns_of_a_write(accumulator):
    total, weight = torch.ones(2, 3), torch.ones(2, 3, requires_grad=True)
    product = (total * weight).sum()
    accumulator(total, torch.ones(2, 3))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


def test_a_written_input_may_interleave_with_another_but_not_overlap_it(accumulator):
    both = torch.ones(2, 6)
    for total, x in [(both[:, :3], both[:, :3]), (both[:, :3], both.numpy()[:, 2:5])]:
        with pytest.raises(quantir.InputError, match="shares memory with"):
            accumulator(total, x)
    assert accumulator(both[:, ::2], both[:, 1::2]) == 3
    assert both.tolist() == [[-1, 1] * 3, [2, 1] * 3]


def test_compiles_that_share_a_cache_entry_have_their_own_buffers(compile_counter):
    first = compile_counter()
    assert [first(STEP).tolist() for _ in range(2)] == [[2, 3], [3, 5]]
    assert compile_counter()(STEP).tolist() == [2, 3]
    assert list(first.buffers()) == ["total"] and "total" not in repr(first)


def test_buffers_survive_saving_and_pickling_and_can_be_reset(compile_counter, tmp_path):
    compiled = compile_counter()
    compiled(STEP)
    compiled.save(tmp_path / "model.quantir")
    for each in (
        quantir.load(tmp_path / "model.quantir"),
        pickle.loads(pickle.dumps(compiled)),
        copy.copy(compiled),
        compiled,
    ):
        assert each(STEP).tolist() == [3, 5]
        each.reset()
        assert each(STEP).tolist() == [2, 3]


def test_no_update_is_lost_between_threads(compile_counter):
    compiled = compile_counter()
    with ThreadPoolExecutor(4) as pool:
        firsts = sorted(pool.map(lambda _: int(compiled(STEP)[0]), range(1000)))
    assert firsts == list(range(2, 1002))


def test_a_failed_call_and_a_profile_leave_the_buffers_alone(compile_counter, monkeypatch):
    monkeypatch.setattr("quantir.api.profile.measure_machine", lambda *_: Machine(None, None, 1e9))
    compiled = compile_counter()
    with pytest.raises(quantir.InputError, match="out of range"):
        compiled(np.array([1, 5]))
    assert compiled.profile().kernels and compiled.profile(STEP).kernels
    assert compiled.buffers()["total"].tolist() == [1, 1]


@pytest.mark.slow
def test_buffers_survive_lowering_to_text(tmp_path):
    (tmp_path / "model.mlir").write_text(str(quantir.lower(Counter(), (STEP,))))
    compiled = quantir.compile(tmp_path / "model.mlir", (STEP,))
    assert [compiled(STEP)[0].tolist() for _ in range(2)] == [[2, 3], [3, 5]]


class Stream(nn.Module):
    """Keeps state in each way that a module can."""

    def __init__(self):
        super().__init__()
        self.register_buffer("keys", torch.zeros(8, 4))
        self.register_buffer("length", torch.tensor(0), persistent=False)
        self.register_buffer("last", torch.ones(4, dtype=torch.bfloat16))
        self.assigned, self.written = torch.zeros(4), torch.zeros(4)
        self.gain = nn.Parameter(torch.ones(4))

    def forward(self, x):
        self.keys[self.length.item()] = x[0]
        self.length += 1
        before, self.last = self.last, x[-1].bfloat16()
        self.assigned = self.assigned * 0.5 + x.sum(0)
        self.written[1:].add_(1)
        self.gain.detach().mul_(2)
        x.mul_(self.gain)
        return self.keys[: self.length.item()], before, self.assigned + self.written


def delay(m, x):
    oldest, m.second, m.first = m.second[1:], m.first.view(3), x.clone()
    return oldest


@pytest.mark.slow
def test_assigning_to_a_buffer_leaves_its_old_tensor_as_it_was():
    model = Fn(delay, first=torch.zeros(3), second=torch.ones(3))
    assert_like_eager_over_calls(model, [(randn(3) + step,) for step in range(4)])


@pytest.mark.slow
def test_each_way_of_keeping_state():
    calls = [(torch.arange(4.0 * rows).view(rows, 4) + rows,) for rows in (3, 1, 5)]
    eager, compiled = Stream(), quantir.compile(Stream(), calls[0], dynamic_shapes=({0: Dim("n", min=1)},))
    for (x,) in calls:
        ours, theirs = x.clone(), x.clone()
        with torch.no_grad():
            torch.testing.assert_close((compiled(ours), ours), (eager(theirs), theirs))
    assert set(compiled.buffers()) == {"keys", "length", "last", "assigned", "written", "gain"}


@pytest.mark.slow
def test_norms_in_training_mode_update_their_running_statistics(caplog):
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Tanh(), nn.InstanceNorm1d(4, track_running_stats=True))
    calls = [(randn(rows, 4, 5) + rows,) for rows in (3, 2, 6)]
    compiled = assert_like_eager_over_calls(model, calls, dynamic_shapes=({0: Dim.DYNAMIC},))
    assert "`0` is in training mode" in caplog.text
    assert compiled.buffers()["0.num_batches_tracked"] == 3 and "2.running_var" in compiled.buffers()


@pytest.mark.slow
def test_an_embedding_with_a_largest_norm_rescales_its_table():
    calls = [(torch.tensor(ids),) for ids in ([0, 2, 2], [1, 2, 4])]
    assert list(assert_like_eager_over_calls(nn.Embedding(5, 4, max_norm=0.5), calls).buffers()) == ["weight"]


@pytest.mark.slow
def test_buffers_that_share_memory_are_refused():
    whole = torch.zeros(4)
    model = Fn(lambda m, x: m.head.add_(1) + x + m.whole[:2], whole=whole, head=whole[:2])
    with pytest.raises(quantir.UnsupportedError, match=r"shares memory|pure function"):
        quantir.compile(model, (randn(2),))


@pytest.mark.slow
@pytest.mark.parametrize("start", [torch.tensor(0), torch.zeros(2)])
def test_an_assignment_of_another_dtype_or_shape_is_refused(start):
    model = Fn(lambda m, x: setattr(m, "total", m.total.sum() + x.mean()) or m.total * x, total=start)
    with pytest.raises(quantir.UnsupportedError, match=r"`total` is .* keeps its dtype and shape"):
        quantir.compile(model, (randn(2),))


@pytest.mark.slow
def test_state_and_a_seed_run_under_upstream_passes():
    model, x = Fn(lambda m, x: m.total.add_(x.mul_(2)) + torch.rand(3), total=torch.zeros(3)), torch.ones(3)
    call, compiled = compile_with_upstream(Example(model, (x,))).call, quantir.compile(model, (x,), seed=0)
    ours, upstreams = x.clone(), x.clone()
    for _ in range(2):
        np.testing.assert_array_equal([*call(upstreams), upstreams], [compiled(ours), ours])


def test_the_command_line_runs_a_model_with_buffers(compile_counter, tmp_path, capsys):
    compile_counter().save(model := str(tmp_path / "model.quantir"))
    np.save(tmp_path / "index.npy", STEP)
    assert (
        main(["run", model, str(tmp_path / "index.npy"), "--seed", "1", "-o", str(tmp_path / "y.npy")]) == 0
    )
    assert np.load(tmp_path / "y.npy").tolist() == [2, 3]
    assert main(["inspect", model]) == 0
    assert ["buffer", "total", "int64[2]"] in map(str.split, capsys.readouterr().out.splitlines())


@pytest.mark.slow
def test_a_buffer_that_no_result_reads_makes_no_state():
    model = Fn(lambda m, x: (m.calls.add_(1), F.relu(x))[1], calls=torch.zeros(()))
    assert not quantir.compile(model, (randn(2),)).signature.updates
