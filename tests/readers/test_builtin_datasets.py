import pytest

from segrepro.catalog.catalog import Catalog

PROTOCOLS = {
    "sift-flow": (33, {"train": 2488, "test": 200}, "test"),
    "nyudv2": (40, {"train": 795, "test": 654}, "test"),
    "pascal-context": (60, {"train": 4998, "val": 5105}, "val"),
    "pascal-context-59": (59, {"train": 4998, "val": 5105}, "val"),
    "ade20k": (150, {"train": 20210, "val": 2000}, "val"),
    "voc2012": (21, {"train": 1464, "val": 1449, "test": 1456}, "val"),
    "voc2012-aug": (21, {"train": 10582, "val": 1449, "test": 1456}, "val"),
}


@pytest.mark.parametrize("name", PROTOCOLS)
def test_a_definition_states_the_papers_protocol(name):
    dataset = Catalog().dataset(name)
    assert (len(set(dataset.classes)), dataset.splits, dataset.report_split) == PROTOCOLS[name]
    assert dataset.average == "truth" and dataset.credit and dataset.terms
    assert Catalog().dataset(dataset.demo).reader == "demo"


def test_datasets_that_share_an_archive_agree_on_it():
    archives = {archive for name in PROTOCOLS for archive in Catalog().dataset(name).archives}
    assert len({archive.filename for archive in archives}) == len(archives)
    for algorithm, _, value in (archive.checksum.partition(":") for archive in archives if archive.checksum):
        assert len(bytes.fromhex(value)) == {"md5": 16, "sha1": 20, "sha256": 32}[algorithm]
