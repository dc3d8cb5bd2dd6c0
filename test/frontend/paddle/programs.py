"""Small programs in Paddle 3's format."""

import json


def op(kind, operands, result, declared=(-1,), **attributes):
    listed = [{"N": name, "AT": {"#": "0.a_any", "D": value}} for name, value in attributes.items()]
    results = [{"%": result, "TT": {"D": [{"#": "0.t_f32"}, list(declared)]}}]
    return {"#": f"1.{kind}", "A": listed, "I": [{"%": i} for i in operands], "O": results}


def save(path, shape, *ops):
    """Value 1 is a float32 input, and the last op's result is the output."""
    ops = [op("data", [], 1, shape, name="x"), *ops, op("fetch", [ops[-1]["O"][0]["%"]], 99, name="y", col=0)]
    path.write_text(json.dumps({"base_code": {}, "program": {"regions": [{"blocks": [{"ops": ops}]}]}}))
    return path
