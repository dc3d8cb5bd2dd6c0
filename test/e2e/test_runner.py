"""The conformance runner must notice everything that it claims to."""

import textwrap

import numpy as np
import pytest
import torch

import quantir
from e2e_tests import __main__ as command
from e2e_tests.builders import Fn, fq, randn
from e2e_tests.compare import Mismatch, compare, reinterpret
from e2e_tests.configs import CONFIGS, Config, Executable
from e2e_tests.execute import execute
from e2e_tests.expectations import Outcome, Verdict, XFail, judge
from e2e_tests.framework import (
    FLOAT_SUMS,
    WHOLE_MODEL,
    Allowance,
    Case,
    Example,
    SuiteError,
    case,
    discover,
    share_of,
)
from e2e_tests.reports import report
from e2e_tests.workers import Pool
from quantir.conformance import xfail_sets
from quantir.ir.traversal import walk
from quantir.runtime.program import Contraction

f32 = np.float32
ONE_STEP = Allowance("requantized", step=1, share=0.01)
PROPORTIONAL = Allowance("each element by itself", proportional=1e-3)


@pytest.mark.parametrize(
    ("actual", "expected", "allowance", "message"),
    [
        (np.nextafter(f32([1, 2]), 3), f32([1, 2]), None, "2 of 2 elements"),
        (np.int64([2**60 + 1]), np.int64([2**60]), None, "1 of 1"),
        (np.int8([1]), np.uint8([1]), None, r"int8\[1\], expected uint8"),
        (f32([1]), f32(1), None, r"float32\[1\], expected float32\[\]"),
        ((f32([1]),), f32([1]), None, r"result\[0\]"),
        ({"a": f32([1])}, {"b": f32([1])}, None, "'b'"),
        ((f32([1]), 3), (f32([1]), 4), None, "is 3, expected 4"),
        (f32([1]), torch.ones(1), None, "expected a Tensor"),
        (torch.ones(1).bfloat16() + 0.01, torch.ones(1).bfloat16(), None, "1 of 1"),
        (f32([np.nan, 1]), f32([0, 1]), FLOAT_SUMS, "is nan"),
        (f32([np.inf, 2]), f32([np.inf, 1]), FLOAT_SUMS, r"at \[1\]"),
        (f32([1000, 1e-3]), f32([1000, 2e-3]), PROPORTIONAL, r"at \[1\]"),
        (np.int32([10**9 + 1]), np.int32([10**9]), FLOAT_SUMS, "1 of 1"),
        (np.uint8([255] + [0] * 99), np.zeros(100, np.uint8), ONE_STEP, "is 255"),
        (np.uint8([1, 1] + [0] * 98), np.zeros(100, np.uint8), ONE_STEP, "2 of 100"),
    ],
)
def test_differences_are_found(actual, expected, allowance, message):
    with pytest.raises(Mismatch, match=message):
        compare(actual, expected, allowance)


def test_allowances_admit_what_they_state():
    compare(f32([np.nan, np.inf, -0.0]), f32([np.nan, np.inf, 0.0]))
    compare(f32([1000, 1e-3]), f32([1000, 0]), FLOAT_SUMS)
    compare(f32([1000.5, 1e-3]), f32([1000, 1e-3]), PROPORTIONAL)
    compare(np.uint8([1] + [0] * 99), np.zeros(100, np.uint8), ONE_STEP)
    with pytest.raises(Mismatch):
        compare(f32([-0.0]), f32([0.0]), bitwise=True)


def test_whole_models_are_judged_against_the_float_model():
    compare(f32([-1.1]), f32([1]), WHOLE_MODEL, unquantized=f32([0]))
    for wrong in (1.2, np.nan):
        with pytest.raises(Mismatch, match="dB further"):
            compare(f32([wrong]), f32([1]), WHOLE_MODEL, unquantized=f32([0]))
    for too_good in (0.8, 0.0):
        with pytest.raises(Mismatch, match="dB nearer"):
            compare(f32([too_good]), f32([1]), WHOLE_MODEL, unquantized=f32([0]))
    with pytest.raises(SuiteError, match="equals the float model's"):
        compare(f32([0]), f32([0]), WHOLE_MODEL, unquantized=f32([0]))


@pytest.mark.parametrize("dropped", [(), (0,), (1,), (2,), (0, 1, 2)], ids=str)
def test_a_compiler_that_drops_a_quantization_step_turns_a_whole_model_red(dropped):
    """The model rounds its input, its hidden layer and its output, each to about the same effect."""

    class Careless(Config):
        def compiled(self, example):
            module = quantir.lower(example.model, example.args, to="imported")
            steps = walk(module, "quantir.fake_quantize", "quantir.fake_quantize_cachemask")
            assert len(steps) == 3
            for index in dropped:
                steps[index].results[0].replace_all_uses_with(steps[index].operands[0])
            return Executable(quantir.compile(module, cache=False), [], flat=True)

    def model(rounded):
        weights = {"first": randn(64, 64, seed=1) / 8, "second": randn(64, 64, seed=2) / 8}
        return Fn(lambda m, x: rounded(rounded(rounded(x) @ m.first) @ m.second), **weights)

    example = Example(model(lambda x: fq(x, 0.05)), (randn(32, 64),), float_model=model(lambda x: x))
    outcome = execute(case(allowance=WHOLE_MODEL)(lambda: example), Careless("careless", ""))
    assert outcome.stage == ("compare" if dropped else None), outcome.message
    assert ("nearer to the float model" in outcome.message) == bool(dropped)


def test_a_share_is_seeded_and_leaves_other_cases_their_lot():
    cases = [Case(f"case{i}", "family", lambda: None) for i in range(1000)]
    drawn = share_of(cases, 0.1, seed=0)
    assert 70 < len(drawn) < 130 and drawn != share_of(cases, 0.1, seed=1)
    assert share_of(cases[500:], 0.1, seed=0) == [each for each in drawn if each in cases[500:]]
    assert share_of(cases, 1.0, seed=0) == cases


def test_signless_results_take_the_sign_but_not_the_width():
    narrow, wide = reinterpret([np.int8([-1]), np.int32([-1])], (np.uint8([0]), np.uint8([0])))
    assert narrow.tolist() == [255] and wide.dtype == np.int32


def test_empty_claims_are_refused():
    for claim in (
        lambda: Allowance("", relative=1.0),
        lambda: XFail("compile", ".*", "anything"),
        lambda: XFail("lowering", "x", "no such stage"),
        lambda: XFail("compile", "x", ""),
        lambda: compare((), ()),
    ):
        with pytest.raises(SuiteError):
            claim()


@pytest.mark.parametrize(
    ("outcome", "verdict"),
    [
        (Outcome("c", "compile", "groups > 1 is unsupported"), Verdict.XFAIL),
        (Outcome("c", "run", "groups > 1 is unsupported"), Verdict.FAIL),
        (Outcome("c", "compile", "crashed: SIGSEGV"), Verdict.FAIL),
        (Outcome("c"), Verdict.XPASS),
    ],
)
def test_an_expected_failure_is_one_specific_failure(outcome, verdict, capsys):
    expected = XFail("compile", "groups > 1", "needs a scatter")
    assert judge(outcome, expected)[0] is verdict
    assert report([outcome], {"c": expected}) == (verdict is Verdict.XFAIL)
    assert f"1 {verdict.value}" in capsys.readouterr().out


def test_the_command_refuses_unknown_names_and_empty_selections(monkeypatch, capsys):
    assert command.main(["--list", "--filter", "^pooling/max_pool_negative_scale$"]) == 0
    assert capsys.readouterr().out == "pooling/max_pool_negative_scale\n"
    assert command.main(["--filter", "no such case"]) == command.main(["--filter", "("]) == 2
    monkeypatch.setitem(xfail_sets.CPU_XFAILS, "renamed_long_ago", XFail("run", "x", "stale"))
    assert command.main(["--list"]) == 2
    assert "renamed_long_ago" in capsys.readouterr().err


def test_every_set_of_expected_failures_has_a_configuration():
    sets = {name.removesuffix("_XFAILS") for name in vars(xfail_sets) if name.endswith("_XFAILS")}
    assert sets == {name.upper().replace("-", "_") for name in CONFIGS}


def outcome_of(call, kinds=(), **claims):
    """Run a case that doubles its inputs, on a "compiler" whose result is `call`."""

    class Fake(Config):
        def compiled(self, example):
            return Executable(call, [Contraction("fc", "matmul", "", kind, "", "a reason") for kind in kinds])

    example = Example(lambda x: x * 2, (f32([1]),), other_args=[(f32([5]),)])
    return execute(case(**claims)(lambda: example), Fake("fake", ""))


@pytest.mark.parametrize(
    ("claim", "kinds", "stage"),
    [
        (True, [True, True], None),
        (True, [True, False], "report"),
        (True, [], "report"),
        (1, [True, False], None),
        (2, [True, False], "report"),
        (False, [False], None),
    ],
)
def test_claims_of_integer_contractions(claim, kinds, stage):
    assert outcome_of(lambda x: x * 2, kinds, integer=claim).stage == stage


def test_careless_buffers_are_found():
    reused = f32([0])
    assert "differs" in outcome_of(lambda x: np.multiply(x, 2, out=reused)).message
    assert "changed its inputs" in outcome_of(lambda x: np.multiply(x, 2, out=x)).message


MISHAPS = """
    import os, signal, time
    import numpy as np
    from e2e_tests.configs import Executable
    from e2e_tests.framework import Example, case

    def compile(example):
        return Executable(example.model, [])

    def doing(action):
        return Example(lambda: (action(), np.ones(1))[1], reference=lambda: np.ones(1))

    @case
    def fine():
        return doing(lambda: None)

    @case
    def raises():
        return doing(lambda: 1 / 0)

    @case
    def crashes():
        return doing(lambda: os.kill(os.getpid(), signal.SIGSEGV))

    @case
    def exits():
        return doing(lambda: os._exit(0))

    @case
    def hangs():
        return doing(lambda: time.sleep(1000))

    @case
    def tells_its_process():
        raise RuntimeError(os.getpid())
"""


def write_package(folder, monkeypatch, name, **modules):
    (folder / name).mkdir()
    for module, text in {"__init__": "", **modules}.items():
        (folder / name / f"{module}.py").write_text(textwrap.dedent(text))
    monkeypatch.syspath_prepend(folder)


@pytest.mark.slow
def test_a_crash_or_a_hang_costs_one_case(tmp_path, monkeypatch):
    write_package(tmp_path, monkeypatch, "mishaps", cases=MISHAPS)
    config = Config("eager", "mishaps.cases:compile", package="mishaps")
    with Pool(config, jobs=2, timeout=3) as pool:
        outcomes = {o.name: o for o in pool.run(["hangs", "crashes", "exits", "raises", "fine"])}
    assert {name: (o.stage, o.message) for name, o in outcomes.items()} == {
        "hangs": ("run", "timed out after 3 s"),
        "crashes": ("run", "crashed: SIGSEGV"),
        "exits": ("run", "crashed: exit status 0"),
        "raises": ("run", "ZeroDivisionError: division by zero"),
        "fine": (None, ""),
    }
    assert "cases.py" in outcomes["crashes"].details

    with Pool(config) as pool:
        first, _, second = pool.run(["tells_its_process", "raises", "tells_its_process"])
    assert first.message == second.message


def test_two_cases_cannot_share_a_name(tmp_path, monkeypatch):
    write_package(tmp_path, monkeypatch, "twins", one=MISHAPS, two=MISHAPS)
    with pytest.raises(SuiteError, match="two cases are named fine: in one and two"):
        discover("twins")
