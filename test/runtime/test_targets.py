"""Finding the CPU's features, with LLVM's own detection as the oracle."""

import llvmlite.binding as llvm

from quantir.runtime import targets


def test_the_features_are_those_that_llvm_finds():
    found = llvm.get_host_cpu_features()
    levels = [each for each in targets.TARGETS.values() if each.architecture == targets.host_architecture()]
    named = {feature for level in levels for feature in level.features} & set(found)
    assert named and targets.host_features() & named == {feature for feature in named if found[feature]}


def test_a_list_of_levels_is_ordered_by_what_they_need():
    found = targets.find_targets("x86-64-v4, x86-64-v2,x86-64-v4,x86-64-v3")
    assert [each.name for each in found] == ["x86-64-v2", "x86-64-v3", "x86-64-v4"]
