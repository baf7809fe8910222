import csv
import html
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from segrepro.markup import Markdown, escape_csv, escape_latex, escape_markdown, markdown_code, unescape_csv
from segrepro.table import Table

RENDERER = MarkdownIt("commonmark").enable(["table", "strikethrough"])
AWKWARD = st.text("ab1 \\`*_[]()<>|~$&#;!-+=.'\",%@").map(lambda text: " ".join(text.split())).filter(bool)


def rendered(markdown):
    return RENDERER.render(markdown).replace("&quot;", '"')


@pytest.mark.parametrize("name", ["<b>", "a|b", "50%", "=1+1", "*x*", "_x_", "&lt;", "[a](b)", "a\\"])
def test_a_name_stays_one_cell_of_text(name):
    page = rendered(Table(["class", "IoU"], [[name, -1.5]]).markdown())
    assert (
        f'<td style="text-align:left">{html.escape(name)}</td>\n<td style="text-align:right">-1.5</td>'
        in page
    )


@pytest.mark.parametrize("text", ["# a", "- a", "+ a", "1. a", "12) a", "---", "> a", "-", "1.", "- - -"])
def test_text_starts_no_block(text):
    assert rendered(escape_markdown(text)) == f"<p>{html.escape(text)}</p>\n"


@given(AWKWARD)
def test_any_text_renders_as_itself(text):
    plain = html.escape(text, quote=False)
    assert rendered(escape_markdown(text)) == f"<p>{plain}</p>\n"
    assert rendered(markdown_code(text)) == f"<p><code>{plain}</code></p>\n"


def test_ordinary_names_and_ready_markdown_are_left_alone():
    for text in ["sift_flow", "FCN+", "Train&Inference", "-0.5", "Table 1. Scores", Markdown("**a**")]:
        assert escape_markdown(text) == text


def test_csv_defuses_formulas_and_keeps_numbers():
    text = Table(["a", "b"], [["=1+1", -1.5], ["-2e-3", "@x"], [None, "a,b"], ["-1+2", " =a"]]).csv()
    assert list(csv.reader(io.StringIO(text)))[1:] == [
        ["'=1+1", "-1.5"],
        ["-2e-3", "'@x"],
        ["", "a,b"],
        ["'-1+2", "' =a"],
    ]


@given(AWKWARD)
def test_csv_escaping_can_be_undone(text):
    assert unescape_csv(escape_csv(text)) == text


def test_latex_specials_are_spelled_out():
    assert (
        escape_latex("50% <b> a|b_c\\") == r"50\% \textless{}b\textgreater{} a\textbar{}b\_c\textbackslash{}"
    )
