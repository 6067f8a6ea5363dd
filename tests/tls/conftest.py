import pytest

from tests.tls.serving import Head


@pytest.fixture
def head(tmp_path):
    with Head(tmp_path / "head") as serving:
        yield serving
