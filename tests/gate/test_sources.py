import csv
import io
import json
import re

import pytest

from gate_files import as_csv, cell, failures, gate, timed
from segrepro.table import Table

CELLS = [
    cell(53.444236, 51.102937, row="=1+1"),
    cell(7.123456, row='a, "b"; c'),
    cell(0.795585, column="break_even_recall"),
    cell(column="model_size_mib", measured=512.449123),
    cell(column="parameters", measured=134489759),
    cell(row="Quoted", status="quoted"),
]
CLEAN = as_csv(CELLS)


def resaved(number=str, order=lambda cells: cells, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(
        order([number(each) if re.fullmatch(r"[\d.]+", each) else each for each in line])
        for line in csv.reader(io.StringIO(CLEAN))
    )
    return text.getvalue()


@pytest.mark.parametrize(
    "baseline",
    [
        "\ufeff" + resaved(),
        resaved(lambda text: text.replace(".", ","), delimiter=";"),
        resaved(lambda text: text.replace(".", ",")),
        resaved(delimiter="\t", quoting=csv.QUOTE_ALL),
        resaved(order=lambda cells: cells[::-1]),
        resaved(lambda text: f"{round(float(text), 2):.12g}"),
        resaved(lambda text: f"{float(text):.2E}"),
        "sep=,\nMy baseline\n\n" + CLEAN + ",,,\n",
        CLEAN.replace("'=1+1", "=1+1"),
    ],
)
def test_a_baseline_saved_by_a_spreadsheet_still_gates(tmp_path, baseline):
    found = gate(tmp_path, CELLS, baseline)
    assert [each.grade for each in found.checks] == ["passed"] * 5
    worse = gate(tmp_path, [CELLS[0] | {"measured": 52.0}, *CELLS[1:]], baseline)
    assert failures(worse) == [("p / T1 / d / =1+1 / mIU", "regression")]


def test_dropped_zeros_do_not_loosen_the_gate(tmp_path):
    baseline = [cell(50, measured="50"), cell(41.123456, row="other")]
    assert gate(tmp_path, [cell(49.7), baseline[1]], baseline).exit_code == 1


@pytest.mark.parametrize(
    ("baseline", "cause"),
    [
        (CLEAN.replace("134489759", '"134,489,759"'), "thousands separators"),
        (CLEAN.replace("512.449123", '"1,512"'), "one decimal mark"),
        (CLEAN.replace("7.123456", "07-Dec"), '"07-dec": it is not a plain number'),
        (CLEAN.replace("7.123456", "nan"), "cannot be a baseline"),
        (CLEAN.replace(",measured,low", ",score,low"), "with the columns"),
        (CLEAN + as_csv([CELLS[1] | {"measured": 9}]).partition("\n")[2], "twice"),
        (as_csv(CELLS[-1:]), "no values"),
        ('{"miou": 1', "not valid JSON"),
        ("[1, 2]", "holds no results"),
        ('{"protocol": 3}', "protocol"),
        ('[{"model": "m", "latency_ms": 1, "rounds": {"forward": [0]}}]', "greater than 0"),
        (CLEAN.replace(",quoted,", ",quotd,"), 'status "quotd"'),
    ],
)
def test_an_unusable_baseline_names_the_cause(tmp_path, baseline, cause):
    found = gate(tmp_path, CELLS, baseline)
    assert found.exit_code == 2
    assert cause in found.failures[0].reason


def test_a_profile_reads_alike_from_csv_and_json(tmp_path):
    row = timed([0.01, 0.0101, 0.0102], [0.001, 0.001])
    text = Table(
        list(row), [[json.dumps(each) if isinstance(each, dict) else each for each in row.values()]]
    ).csv()
    assert [each.grade for each in gate(tmp_path, [row], text).checks] == ["passed"] * 5
    assert "cut short" in gate(tmp_path, [row], text.replace("0.0102]}", "0.01")).failures[0].reason


def test_results_of_another_command_are_not_comparable(tmp_path):
    assert gate(tmp_path, [timed([0.01], [0.001])], CELLS).exit_code == 3
