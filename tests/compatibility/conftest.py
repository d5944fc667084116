import pytest

from tests.compatibility.installations import install_release


@pytest.fixture(scope="session")
def release():
    return install_release()
