import pytest


@pytest.fixture(scope="session")
def painted(tmp_path_factory):
    """Seventeen images, an odd number, of two sizes."""
    from toy_segmenters import painted_split

    return painted_split(
        tmp_path_factory.mktemp("painted"), [(16, 24) if i % 3 else (24, 20) for i in range(17)]
    )
