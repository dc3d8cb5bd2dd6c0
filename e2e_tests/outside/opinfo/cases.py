from e2e_tests.framework import Case

CASES: list[Case] = []
