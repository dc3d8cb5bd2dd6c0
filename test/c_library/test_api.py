"""The functions of an exported library. The oracles are NumPy, and the same model called from Python."""

import ctypes
import dataclasses
import os

import numpy as np
import pytest
import torch

import quantir
from quantir.runtime.signature import Update
from test.c_library.binding import INPUT, OUTPUT, USAGE, WEIGHTS, Library, Refusal, Tensor, tensor
from test.runtime.test_state import TABLE, UPDATES, History, with_updates

IDS, PAIR = np.array([1, 2]), np.float32([0, 10])


def refused(status, words):
    return pytest.raises(Refusal, match=f"^{status}: .*{words}")


@pytest.fixture(scope="module")
def library(fixed, tmp_path_factory):
    return Library(fixed, tmp_path_factory.mktemp("fixed"))


@pytest.fixture(scope="module")
def history():
    examples = torch.tensor([0, 1, 2]), torch.zeros(4, 2), torch.zeros(2)
    shapes = {0: torch.export.Dim("new", max=5)}, {0: torch.export.Dim("old")}, None
    return quantir.compile(History(), examples, dynamic_shapes=shapes)


@pytest.fixture(scope="module")
def dynamic(history, tmp_path_factory):
    return Library(history, tmp_path_factory.mktemp("dynamic"))


def test_a_fixed_shape_needs_no_dims_and_the_output_goes_where_the_caller_says(library, fixed, network):
    x, y = network[1].numpy(), np.zeros(12, np.float32)
    for threads in (0, 1, 3):
        y[:] = 7
        _, (output,) = library.run_tensors(library.create(threads=threads), [tensor(x, ())], [tensor(y)])
        assert y.tobytes() == fixed(x).tobytes() + np.float32([7, 7]).tobytes()
        assert (output.dims[: output.rank], output.bytes) == ([1, 10], y.nbytes)


def test_the_signature_is_described(dynamic):
    signature = dynamic.describe()
    rows = signature.inputs[1]
    assert (signature.name, signature.input_count, signature.output_count) == (b"main", 3, 3)
    assert (rows.name, rows.dtype, rows.type) == (b"rows", b"float32", b"float32[old, 2]")
    assert (rows.element_bytes, rows.dims[: rows.rank], rows.bytes) == (4, [-1, 2], -1)
    assert signature.inputs[2].bytes == 8
    assert not signature.next and not dynamic.code.model_describe(b"other")


@pytest.mark.parametrize("offset", [0, 3])
def test_weights_come_from_memory_of_any_alignment(library, fixed, network, offset):
    data = np.fromfile(library.weights, np.uint8)
    memory = np.empty(data.size + 128, np.uint8)
    placed = memory[-memory.ctypes.data % 64 + offset :][: data.size]
    placed[:] = data
    x = network[1].numpy()
    assert library.run(library.create(placed), x)[0].tobytes() == fixed(x).tobytes()


def test_weights_that_are_not_the_librarys_own_are_refused(library, dynamic, tmp_path):
    data = library.weights.read_bytes()
    spoiled = {
        "cut short": [b"", data[:10], data[:4096], data[:-1]],
        "too long": [data + b"\0"],
        "not a weights file": [bytes(len(data))],
        "another model": [dynamic.weights.read_bytes()],
        "damaged": [
            data[:-1] + bytes([data[-1] ^ 128]),
            data[:5000] + data[5008:5016] + data[5000:5008] + data[5016:],
        ],
    }
    for reason, files in spoiled.items():
        for contents in files:
            (tmp_path / "bad").write_bytes(contents)
            for source in (tmp_path / "bad", np.frombuffer(contents, np.uint8)):
                with refused(WEIGHTS, reason):
                    library.create(source)
    os.mkfifo(tmp_path / "pipe")
    for name, reason in {"pipe": "not a regular", ".": "not a regular", "absent": "No such file"}.items():
        with refused(WEIGHTS, reason):
            library.create(tmp_path / name)


def test_options_are_checked(library, dynamic):
    arena = np.empty(library.code.model_arena_bytes(2), np.uint8)
    with refused(USAGE, f"needs {arena.size} for 2 threads"):
        library.create(threads=2, arena=arena.ctypes.data, arena_bytes=arena.size - 1)
    with refused(USAGE, "`threads` is -1"):
        library.create(threads=-1)
    assert dynamic.code.model_arena_bytes(2) == 0
    with refused(USAGE, "takes no arena"):
        dynamic.create(arena=arena.ctypes.data, arena_bytes=arena.size)


@pytest.mark.parametrize("new", [0, 1, 5])
def test_sizes_vary(dynamic, new):
    results = dynamic.run(dynamic.create(), np.arange(new), TABLE[:3], PAIR)
    np.testing.assert_equal(results, [TABLE[:3].sum(0), TABLE[:new], PAIR[::-1] + 1])


@pytest.mark.parametrize(
    ("ids", "words"),
    [
        (
            np.zeros(6, np.int64),
            r"axis 0 of `ids` is 6, but the model takes int64\[new\].* new is from \d to 5",
        ),
        (tensor(IDS, (-1,)), "axis 0 of `ids` is -1"),
        (tensor(IDS, ()), "`ids` has rank 0"),
        (Tensor(IDS.ctypes.data, 16, 1000), "`ids` has rank 1000"),
        (tensor(IDS, (3,)), "`ids` has 16 bytes, and its shape needs 24"),
        (Tensor(None, 16, 1, (2,)), "`ids` has no data"),
        (Tensor(IDS.ctypes.data + 1, 8, 1, (1,)), "`ids` is misaligned"),
        (np.array([1, 6]), "out of"),
    ],
)
def test_a_bad_input_is_an_error_and_the_context_lives_on(dynamic, ids, words):
    context = dynamic.create()
    with refused(INPUT, words):
        dynamic.run(context, ids, TABLE, PAIR)
    np.testing.assert_equal(dynamic.run(context, IDS, TABLE, PAIR)[1], TABLE[IDS])


def test_bad_outputs_and_arguments_are_errors(dynamic):
    context, inputs = dynamic.create(), [tensor(each) for each in (IDS, TABLE, PAIR)]
    room = np.zeros(3, np.float32)
    for output, words in (
        (tensor(room), "needs 16 bytes, and has 12"),
        (tensor(TABLE[4:]), "shares memory with `rows`"),
        (Tensor(room.ctypes.data + 1, 8), "misaligned"),
    ):
        with refused(OUTPUT, words):
            dynamic.run_tensors(context, inputs, [Tensor(), output, Tensor()])
    with refused(USAGE, "has 3 inputs and 3 outputs, but the call has 2 and 1"):
        dynamic.run_tensors(context, inputs[:2], [Tensor()])
    with refused(USAGE, "no entry point `other`"):
        dynamic.run_tensors(context, inputs, [Tensor()] * 3, b"other")
    with refused(USAGE, "NULL"):
        dynamic.run_tensors(None, inputs, [Tensor()] * 3)


def test_the_callers_state_is_updated_in_place(history, tmp_path):
    library = Library(with_updates(history, UPDATES), tmp_path)
    context, rows, pair = library.create(), np.zeros((4, 2), np.float32), PAIR.copy()
    assert [each.access for each in library.describe().inputs[:3]] == [0, 2, 1]
    inputs, _ = library.run_tensors(context, [tensor(IDS), tensor(rows, (1, 2)), tensor(pair)], [Tensor()])
    assert (inputs[1].dims[0], rows[1:3].tolist(), pair.tolist()) == (3, TABLE[IDS].tolist(), [11, 1])
    with refused(INPUT, "no spare bytes"):
        library.run_tensors(context, inputs, [Tensor()])
    with refused(INPUT, "`rows` shares memory with `pair`"):
        library.run(context, IDS, tensor(rows, (1, 2)), rows[3])
    assert pair.tolist() == [11, 1]


def test_an_output_behind_state_keeps_its_place(history, tmp_path):
    library, pair = Library(with_updates(history, (Update(2, 0),)), tmp_path), PAIR.copy()
    np.testing.assert_equal(library.run(library.create(), IDS, TABLE, pair), [TABLE[IDS], [11, 1]])
    np.testing.assert_equal(pair, TABLE.sum(0))


class Noisy(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.tensor([1.0, 2.0, 3.0]))

    def forward(self, x):
        return self.total.add_(x) * 2, torch.rand(4)


def test_each_context_has_its_own_buffers_and_random_numbers(tmp_path):
    x = np.ones(3, np.float32)
    model = quantir.compile(Noisy(), (torch.ones(3),))
    model(x)
    library = Library(model, tmp_path)
    arena = np.empty(library.code.model_arena_bytes(0), np.uint8)
    first, second = library.create(), library.create(arena=arena.ctypes.data, arena_bytes=arena.size)
    results = [library.run(each, x) for each in (first, first, second, second)]
    assert [total[0] for total, _ in results] == [6, 8, 6, 8]
    assert len({noise.tobytes() for _, noise in results}) == 4

    library.code.model_reset(second), library.code.model_seed(second, ctypes.c_uint64(2**63 + 5))
    model.reset(), model.seed(2**63 + 5)
    for _ in range(2):
        np.testing.assert_equal(library.run(second, x), list(model(x)))


def test_names_stay_text(history, tmp_path):
    names = '"); abort(); /* \\', "*/\n#error ??/ %n%s", "größe 名前 MODEL_run\x017"
    signature = history.signature
    inputs = tuple(
        dataclasses.replace(spec, name=name) for spec, name in zip(signature.inputs, names, strict=True)
    )
    program = dataclasses.replace(history.program, faults=names[1:2] * len(history.program.faults))
    library = Library(quantir.Compiled(program, dataclasses.replace(signature, inputs=inputs)), tmp_path)
    assert [each.name.decode() for each in library.describe().inputs[:3]] == list(names)
    with pytest.raises(Refusal) as refusal:
        library.run(library.create(), np.array([9]), TABLE, PAIR)
    assert refusal.value.args == (INPUT, names[1])
