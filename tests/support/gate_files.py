"""Results and baselines for the gate, written by hand."""

import json
from statistics import fmean, stdev

import numpy as np

from segrepro.gate.check import check
from segrepro.reporting.paper.cells import COLUMNS
from segrepro.table import Table


def cell(*seeds, row="FCN+", column="mIU", trained="here", **fields):
    """A row of results.csv with one value for each seed. Equal `trained` means equal weights."""
    found = {
        **{"paper": "p", "table": "T1", "dataset": "d", "row": row, "column": column, "run": row},
        **{"status": "measured", "profile": "paper", "protocol": "d/test; 64 images", "device": "CPU A"},
        "arithmetic": "float32",
    }
    if seeds:
        found |= {"measured": round(fmean(seeds), 6), "seeds": len(seeds)}
        found["weights"] = " | ".join(f"w-{row}-{trained}-{seed}" for seed in range(len(seeds)))
    if seeds[1:]:
        found |= {
            "seed_sd": round(stdev(seeds), 6),
            "seed_values": " | ".join(f"{each:.6f}" for each in seeds),
        }
    return found | fields


def as_csv(cells):
    return Table(COLUMNS, [[each.get(name) for name in COLUMNS] for each in cells]).csv()


def timed(seconds, reference, /, **fields):
    """A row of profile.json."""
    return {
        **{"model": "net", "batch_size": 1, "size": "64x64", "precision": "float32", "mode": "eager"},
        **{"device": "CPU A", "status": "ok", "parameters": 1000, "size_mib": 1000 / 2**18, "gflops": 2.125},
        "latency_ms": 1000 * float(np.median(seconds)),
        "forward_images_per_second": 1 / float(np.mean(seconds)),
        "samples": {"forward": list(map(float, seconds))},
        "reference": {"forward": list(map(float, reference))},
        **fields,
    }


def gate(folder, results, baseline, tolerance=None):
    """Each side is text, a list of cells, or a list of a profile's rows."""
    paths = folder / "results", folder / "baseline"
    for path, content in zip(paths, (results, baseline), strict=True):
        if not isinstance(content, str):
            content = json.dumps(content) if content and "model" in content[0] else as_csv(content)
        path.write_text(content, encoding="utf-8", newline="")
    return check(*paths, tolerance)


def failures(found):
    return [(each.name, each.grade) for each in found.failures]
