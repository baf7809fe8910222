"""Run by Python at start-up: completes the simulated GPU as each library is imported, and imports none."""

import sys
from importlib.machinery import PathFinder, SourceFileLoader

LIBRARIES = ("torch", "torchvision", "triton")


class Completing(SourceFileLoader):
    def exec_module(self, module):
        super().exec_module(module)
        import simulated_gpu

        getattr(simulated_gpu, f"complete_{self.name}")()

    @classmethod
    def find_spec(cls, name, path=None, target=None):
        spec = PathFinder.find_spec(name, path) if name in LIBRARIES else None
        if spec:
            spec.loader = cls(name, spec.origin)
        return spec


sys.meta_path.insert(0, Completing)
