from segrepro.table import Table, Text

TABLE = Table(
    ["class", "IoU"], [["<b>|50%", -1.5], [Text("sky", link="a b"), Text("9", "best")], [None, "n/a"]]
)


def test_every_format_holds_the_same_cells_as_text():
    assert TABLE.text().splitlines()[2:4] == ["| <b>|50% |  -1.5 |", "| sky     |     9 |"]
    assert TABLE.csv() == "class,IoU\n<b>|50%,-1.5\nsky,9\n,n/a\n"
    assert " ".join(TABLE.markdown().splitlines()[3].split()) == "| [sky](a%20b.md) | **9** |"
    assert '<tr><td>&lt;b&gt;|50%</td><td style="text-align: right;">-1.5</td></tr>' in TABLE.html()
    top, head, body = (" ".join(part.split()) for part in TABLE.latex().split("rule")[:3])
    assert (top, head) == (r"\begin{tabular}{lr} \top", r"class & IoU \\ \mid")
    assert body.startswith(r"\textless{}b\textgreater{}\textbar{}50\% & $-$1.5 \\ sky & \textbf{9} \\")


def test_a_table_with_no_rows_keeps_its_header():
    empty = Table(["class", "IoU"], [])
    assert all("IoU" in text for text in (empty.text(), empty.markdown(), empty.latex(), empty.html()))
