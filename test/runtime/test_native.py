"""The thread pool, the workspaces and the allocator."""

import ctypes
import mmap
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import quantir
from quantir.runtime.cpu import CpuExecutable, Guard
from test.processes import in_fork
from test.runtime.probes import FAULT, probe


def meeting(size, parties):
    return np.array([0, parties] + [0] * (size - 2))


@pytest.mark.parametrize("threads", [1, 2, 3, 8])
def test_every_task_runs_exactly_once(threads):
    model = probe("count", weight=200, threads=threads)
    for size in (0, 1, 2, 3, 7, 8, 9, 1000, 5):
        np.testing.assert_array_equal(model(np.arange(size))[0], np.arange(size) + 200)


def test_tasks_run_at_once_even_after_the_workers_have_slept():
    model = probe("meet", threads=4)
    for pause in (0, 0, 0.0005, 0.001, 0.002, 0.05):
        time.sleep(pause)
        assert model(meeting(4, parties=4))[0].all()


def test_idle_workers_sleep():
    def idle():
        probe("meet", threads=4)(meeting(4, parties=4))
        time.sleep(0.05)
        before = time.process_time()
        time.sleep(0.3)
        assert time.process_time() - before < 0.01

    assert in_fork(idle) == 0


def test_calls_release_the_gil_and_do_not_wait_for_each_other():
    model, shared = probe("meet", threads=2), meeting(2, parties=3)
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(model, shared)
        while shared[0] < 2 and not call.done():  # This line can run only if the blocked call lets it.
            time.sleep(0.001)
        assert not call.done()
        model(shared)
        assert call.result()[0].all()


def test_many_threads_share_one_model():
    model = probe("count", weight=30, threads=3)
    inputs = [np.arange(size % 97 * 11) + size for size in range(400)]
    with ThreadPoolExecutor(8) as pool:
        for x, (y,) in zip(inputs, pool.map(model, inputs), strict=True):
            np.testing.assert_array_equal(y, x + 30)


def test_a_child_gets_new_workers_even_if_forked_during_a_call():
    count, meet, stop = probe("count", weight=500), probe("meet", threads=3), threading.Event()

    def keep_calling():
        while not stop.is_set():
            count(np.arange(64))

    def child():
        np.testing.assert_array_equal(count(np.arange(64))[0], np.arange(64) + 500)
        meet(meeting(3, parties=3))

    child()
    with ThreadPoolExecutor(1) as pool:
        caller = pool.submit(keep_calling)
        try:
            assert [in_fork(child) for _ in range(5)] == [0] * 5
        finally:
            stop.set()
        caller.result()


def test_subnormals_survive_a_caller_that_flushes_them():
    import torch

    def flush_and_call():
        assert torch.set_flush_denormal(True)
        assert probe("meet", threads=3)(meeting(3, parties=3))[0].all()
        assert np.float32(1e-30) * np.float32(1e-10) == 0

    assert in_fork(flush_and_call) == 0


@pytest.mark.parametrize("size", [5, 100_000])
def test_outputs_outlive_later_calls_and_the_model(size):
    model = probe("count")
    kept = [model(np.full(size, i))[0][1:] for i in range(4)]
    for _ in range(4):
        model(np.full(size, 99))
    del model
    assert [set(np.unique(y)) for y in kept] == [{3}, {4}, {5}, {6}]
    assert all(y.flags.writeable for y in kept)


@pytest.mark.parametrize("position", [0, 499, 999])
def test_a_fault_raises_and_leaves_the_model_usable(position):
    model, x = probe("count", threads=3), np.arange(1000)
    with pytest.raises(quantir.InputError, match=FAULT):
        model(np.where(x == position, -1, x))
    np.testing.assert_array_equal(model(x)[0], x + 3)


@pytest.mark.parametrize("size", [2**60, 2**63 - 1, -8])
def test_a_failed_allocation_raises_and_leaves_the_model_usable(size):
    model = probe("hoard")
    with pytest.raises(quantir.OutOfMemoryError):
        model(np.array([size]))
    assert model(np.array([1 << 20]))[0] == [1 << 20]


def test_time_is_charged_to_the_step_that_took_it():
    model, nanoseconds = probe("count", weight=0), np.zeros(3, np.int64)
    CpuExecutable(model.program, model.signature).run([np.arange(100)], 1, nanoseconds)
    assert (nanoseconds > 0).tolist() == [True, False, True]


@pytest.mark.parametrize(
    ("buffer", "length"), [(0, 2), (1, 2), (2, 8), (3, 8)], ids=["input", "output", "weights", "slot"]
)
def test_guard_pages_catch_the_first_element_outside(buffer, length):
    model = probe("peek")

    def peek(guard, index):
        executable = CpuExecutable(model.program, model.signature, guard)
        return in_fork(lambda: executable.run([np.array([buffer, index])], 1))

    assert [peek(Guard.AFTER, length - 1), peek(Guard.BEFORE, 0)] == [0, 0]
    assert [peek(Guard.AFTER, length), peek(Guard.BEFORE, -1)] == [-signal.SIGSEGV] * 2


@pytest.mark.skipif(sys.platform != "linux", reason="it relies on Linux placing mappings from the top down")
def test_code_links_when_the_free_pages_are_gigabytes_apart():
    """That is so in a process with many large libraries, and code reaches its constants by 32-bit offsets."""
    libc, page, apart = ctypes.CDLL(None), mmap.PAGESIZE, 3 << 30
    libc.mmap.restype, model = ctypes.c_size_t, probe("meet", threads=1)

    def reserve(size):
        return libc.mmap(None, ctypes.c_size_t(size), 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, None)

    def link_and_call():
        start = reserve(8 * apart)
        for size in (256 * page, page):
            while reserve(size) > start:  # Fill every gap above the reservation.
                pass
        for index in range(1, 8):
            libc.munmap(ctypes.c_size_t(start + index * apart), ctypes.c_size_t(page))
        assert model(meeting(2, parties=1))[0].all()

    assert in_fork(link_and_call) == 0
