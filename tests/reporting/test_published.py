import pytest

from handmade_store import Study
from segrepro.catalog.catalog import Catalog
from segrepro.errors import InputError
from segrepro.reporting.paper.layout import lay_out
from segrepro.reporting.paper.published import read_published

TABLE = '[tables.1]\nrows = [{ label = "A, tuned", run = "a" }]'
HEADER = "table,row,column,value\n"


@pytest.mark.parametrize(
    "text",
    [
        HEADER + 'T1,"A, tuned",mIU,41.20',
        '\ufeffTable, Row, Column, Value\r\n\r\nTable 1, "A, tuned", miu, 41.20 %\r\n,,,\r\n',
        "My numbers\nvalue;table;row;column\n41,20;1;A, tuned;mIU\n-;1;A, tuned;pAcc",
        "table\trow\tcolumn\tvalue\tnote\ntable1\tA,\u00a0tuned\tmIU\t41.20",
    ],
)
def test_files_as_people_save_them(tmp_path, text):
    cells = Study(tmp_path, TABLE, published=text).cells()
    assert [cell["published"] for cell in cells.values()] == ["", "", "41.20", ""]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("T1,A,mIU,41.2", "has no header"),
        (HEADER + "T1,A, tuned,mIU,41.2", "line 2: 5 cells under 4 headings"),
        (HEADER + 'T1,"A, tuned,mIU,41.2', "Check its quotes"),
        (HEADER + 'T1,"A, tuned",mIU,"1,234"', "not a plain number"),
        (HEADER + 'T1,"A, tuned",mIU,nan', "not a plain number"),
        (HEADER + "T1,A tuned,mIU,41.2", 'Did you mean "A, tuned"'),
        (HEADER + 'T2,"A, tuned",mIU,41.2', 'unknown table "T2"'),
        (HEADER + 'T1,"A, tuned",mUI,41.2', 'unknown column "mUI"'),
        (HEADER + 'T1,"A, tuned",mIU,41.2\n' * 2, "line 3: this cell already has a value"),
    ],
)
def test_a_value_is_never_dropped_silently(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        Study(tmp_path, TABLE, published=text).report()


@pytest.mark.parametrize("name", ["holistic", "oaseg"])
def test_every_published_number_of_a_paper_reaches_its_report(tmp_path, name):
    paper = Catalog().paper(name)
    cells = Study(tmp_path).report(paper).cells
    assert {(c.table, c.dataset, c.row, c.column, c.published) for c in cells if c.published} == {
        (v.table, v.dataset, v.row, v.column, v.value) for v in read_published(paper.source / "published.csv")
    }


def test_the_published_gains_are_those_that_the_errata_give():
    table = next(each for each in lay_out(Catalog(), Catalog().paper("holistic")) if each.name == "table2")
    miou = {slot.row.label: float(slot.published["mIU"].value) for slot in table.slots}
    for network in ("FCN+", "DilatedNet+"):
        assert f"{miou[f'Holistic {network}'] - miou[network]:.2f} for {network}" in table.table.errata[0]
