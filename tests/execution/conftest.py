import pytest

from forked import Project
from toy_paper import make_catalog


@pytest.fixture(scope="session")
def toy_catalog(tmp_path_factory):
    return make_catalog(tmp_path_factory.mktemp("catalog"))


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory, toy_catalog):
    project = Project(tmp_path_factory.mktemp("undisturbed"), toy_catalog)
    project.reproduce().ends()
    return project


@pytest.fixture
def project(tmp_path, toy_catalog):
    project = Project(tmp_path / "project", toy_catalog)
    yield project
    for command in project.commands:
        command.kill()
