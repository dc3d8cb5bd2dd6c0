"""Finding the CPU's level from the names that LLVM and Linux really use."""

from pathlib import Path

import llvmlite.binding as llvm
import pytest

from quantir.runtime import targets

CORTEX_A72 = "fp asimd evtstrm crc32 cpuid"
NEOVERSE_N1 = (
    "fp asimd evtstrm aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm lrcpc dcpop asimddp"
)


@pytest.mark.parametrize(
    ("cores", "level"),
    [
        ([NEOVERSE_N1] * 2, "armv8-dotprod"),
        ([CORTEX_A72], "armv8"),
        ([NEOVERSE_N1, CORTEX_A72], "armv8"),
        ([], "armv8"),
    ],
)
def test_the_arm_level_is_what_every_core_has(cores, level, monkeypatch):
    cpuinfo = "".join(f"processor\t: {i}\nFeatures\t: {names}\n\n" for i, names in enumerate(cores))
    monkeypatch.setattr(Path, "read_text", lambda path: {"/proc/cpuinfo": cpuinfo}[str(path)])
    monkeypatch.setattr(llvm, "get_process_triple", lambda: "aarch64-unknown-linux-gnu")
    monkeypatch.setattr(llvm, "get_host_cpu_features", lambda: {"neon": True, "fp-armv8": True, "crc": True})
    monkeypatch.setattr(targets, "host_features", targets.host_features.__wrapped__)
    assert targets.host_target().name == level


def test_every_feature_of_a_level_has_a_name_that_is_asked_for():
    named = {"aarch64": set(targets._LINUX_ARM_NAMES.values())}
    if targets.host_architecture() == "x86_64":
        named["x86_64"] = set(llvm.get_host_cpu_features())
    for target in targets.TARGETS.values():
        assert target.architecture not in named or set(target.features) <= named[target.architecture]
