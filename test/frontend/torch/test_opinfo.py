"""The `opinfo` configuration can fail. It runs in a new process, since importing OpInfo sets global flags."""

import pytest

from test.processes import in_new_python

BREAK_A_RULE = """
from e2e_tests.__main__ import main
from quantir.frontend.torch.rules import RULES
from quantir.frontend.torch.tracer import Rule

arguments = ["--config=opinfo", "--jobs=0", "--filter=/(erfc|randn|as_strided.partial_views)-float32"]
assert main(arguments) == 0
RULES["aten.erfc"] = Rule(lambda t, x: x.erf())
for name in ("aten.randn", "aten.as_strided"):
    RULES[name] = Rule(lambda t, *operands, rule=RULES[name]: rule.convert(t, *operands) + 1, folds=False)
assert main(arguments) == 1
"""


@pytest.mark.slow
def test_a_wrong_rule_turns_a_case_red_even_if_it_is_random_or_partly_refused(pytestconfig):
    output = in_new_python(BREAK_A_RULE, cwd=pytestconfig.rootpath)
    assert output.splitlines()[0] == "2 passed, 1 failed as expected"
    assert output.splitlines()[-1] == "3 failed"
