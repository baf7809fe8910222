"""The package's modules import one another in no circle, even within one layer."""

from graphlib import TopologicalSorter

import grimp


def test_there_is_no_import_circle():
    graph = grimp.build_graph("segrepro", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    # The package itself names the public functions for type checkers, and loads them on first use.
    imports["segrepro"] = set()
    assert len(list(TopologicalSorter(imports).static_order())) > 200
