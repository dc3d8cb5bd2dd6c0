"""Seeded damage to real Paddle files gives valid IR or an error that blames the model, and nothing else."""

import json
import random
import shutil

import pytest

from e2e_tests.cases.paddle_models import MODELS
from quantir.errors import InvalidModelError, UnsupportedError
from quantir.frontend.paddle import import_paddle
from quantir.frontend.paddle.messages import ProgramMessage

NUMBERS = [0, 1, -1, 2, 3, -7, 448, 2**31 - 1, -(2**31)]
JSON_VALUES = [*NUMBERS, 2**70, 0.5, float("nan"), True, None, "", "SAME", "\ud800", [], [[]], {}]


def damage_bytes(data, rng):
    data, start = bytearray(data), rng.randrange(len(data))
    kind = rng.randrange(4)
    if kind == 0:
        data[start] ^= 1 << rng.randrange(8)
    elif kind == 1:
        data[start : start + 8] = rng.choice([b"\xff", b"\0", b"\x7f"]) * 8
    elif kind == 2:
        del data[start : start + rng.choice([1, 4, 64, len(data)])]
    else:
        data[start:start] = rng.randbytes(rng.randrange(1, 9))
    return data


def damage_json(data, rng):
    """Most damage to bytes stops at the parser, so this changes one node of the parsed graph."""
    document = json.loads(data)
    ops = document["program"]["regions"][0]["blocks"][0]["ops"]
    op = rng.choice([op for op in ops if op["#"] != "p"])
    if rng.random() < 0.2:
        op["#"] = rng.choice(ops)["#"]
        return json.dumps(document).encode()
    parent, key = op, rng.choice(["A", "A", "I", "O"])
    while isinstance(child := parent.get(key) if isinstance(parent, dict) else parent[key], dict | list):
        if not child or rng.random() < 0.05:
            break
        preferred = [name for name in ("AT", "D", "%") if name in child] if isinstance(child, dict) else []
        parent, key = (
            child,
            rng.choice(preferred or list(child if isinstance(child, dict) else range(len(child)))),
        )
    parent[key] = rng.randrange(200) if key == "%" else rng.choice(JSON_VALUES)
    return json.dumps(document).encode()


def damage_message(data, rng):
    program = ProgramMessage.FromString(data)
    ops = program.blocks[0].ops
    op, other, kind = rng.choice(ops), rng.choice(ops), rng.randrange(5)
    if kind == 0:
        op.type = other.type
    elif kind == 1 and op.inputs:
        rng.choice(op.inputs).variables[:] = rng.choice(other.outputs).variables
    elif kind == 2:
        dims = rng.choice(program.blocks[0].variables).type.dense.tensor.dims
        dims.insert(rng.randrange(len(dims) + 1), rng.choice(NUMBERS))
    else:
        for attribute in rng.sample(list(op.attributes), min(2, len(op.attributes))):
            attribute.type = attribute.type if kind == 3 else rng.randrange(18)
            attribute.int = attribute.long = attribute.float = rng.choice(NUMBERS)
            attribute.ints[:] = rng.choices(NUMBERS, k=len(attribute.ints) or 2)
    return program.SerializeToString()


TARGETS = [
    ("resnet_pdmodel/model.pdmodel", damage_bytes),
    ("resnet_pdmodel/model.pdiparams", damage_bytes),
    ("resnet_json/model.json", damage_bytes),
    *[(f"{name}_json/model.json", damage_json) for name in ("resnet", "image_ops", "tensor_ops")],
    *[
        (f"{name}_pdmodel/model.pdmodel", damage_message)
        for name in ("ernie", "image_ops", "tensor_ops", "rules")
    ],
]


@pytest.mark.parametrize("count", [8, pytest.param(300, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("file", "damage"), TARGETS)
def test_damage_is_refused_or_harmless(file, damage, count, tmp_path):
    original = MODELS / file
    folder = shutil.copytree(original.parent, tmp_path / "model")
    graph = folder / ("model.json" if original.suffix == ".json" else "model.pdmodel")
    refused = 0
    for seed in range(count):
        (folder / original.name).write_bytes(damage(original.read_bytes(), random.Random(seed)))
        try:
            assert import_paddle(graph).module.operation.verify()
        except (InvalidModelError, UnsupportedError):
            refused += 1
        except Exception as error:
            error.add_note(f"with the seed {seed}")
            raise
    assert refused
