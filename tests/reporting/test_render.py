import subprocess
import warnings

import pytest
from matplotlib.figure import Figure

from segrepro.reporting.render import figure
from segrepro.reporting.render.latex import latex
from segrepro.table import Table

NAMES = [
    "δρόμος",
    "Дорога",
    "背景",
    "도로",
    "ścieżka ąę",
    "e\u0301",
    "50% <b> a|b_c\\ {$#&~^}",
    "[x]*",
    "a\x07😀",
]


def compile_latex(folder, text):
    (folder / "main.tex").write_text(text, encoding="utf-8")
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "main.tex"]
    log = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace").stdout
    assert "Output written on main.pdf" in log, log[-2000:]


@pytest.mark.latex
def test_names_in_any_script_compile(tmp_path):
    blocks = [range(32, 0x530), range(0x2000, 0x2300)]
    every = [
        "".join(map(chr, block[start : start + 40])) for block in blocks for start in range(0, len(block), 40)
    ]
    table = Table(["Класс", "IoU"], [[name, -1.5] for name in NAMES + every], labels=1)
    compile_latex(tmp_path, latex("標題", "tab:a", [table], NAMES, comments=NAMES))


def test_latex_keeps_each_name_beside_the_form_that_pdflatex_can_set():
    text = Table(["name"], [["Дорога"], ["γ=0.5"], ["café"], ["背景"]]).latex()
    for cell in (r"\segreprotext{Дорога}{Doroga}", r"{γ}{$\gamma$}=0.5", " café ", "{背景}{BeiJing}"):
        assert cell in text


def test_no_text_in_a_picture_is_drawn_as_boxes(monkeypatch):
    monkeypatch.setattr(figure, "_FONTS", ["DejaVu Sans"])
    page = Figure()
    axes = page.add_subplot(title="背景")
    axes.plot([0, 1], label="箱")
    axes.set_yticks([0, 1], ["도로", "Дорога"])
    axes.legend()
    with warnings.catch_warnings(action="error"):
        figure.as_png(page)
    assert [label.get_text() for label in axes.get_yticklabels()] == ["DoLo", "Дорога"]
    assert [figure.class_label(7, name) for name in ("背景", "δρόμος")] == ["7: BeiJing", "δρόμος"]
