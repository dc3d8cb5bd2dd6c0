from e2e_tests.expectations import XFail

XFAILS: dict[str, XFail] = {}
