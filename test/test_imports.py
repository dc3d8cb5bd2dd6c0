"""The one kind of import cycle that import-linter's contracts do not see."""

import grimp


def test_no_package_imports_a_module_of_its_own_that_imports_it_back():
    graph = grimp.build_graph("quantir", cache_dir=None)
    cycles = [
        graph.find_shortest_chain(module, package)
        for package in graph.modules - {"quantir"}  # Its public names load on first use.
        for module in graph.find_modules_directly_imported_by(package)
        if module.startswith(f"{package}.")
    ]
    assert [chain for chain in cycles if chain and "quantir" not in chain] == []
