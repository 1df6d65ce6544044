import pytest
from hypothesis import settings

from tests.support.pool import Pool, configure_process

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
configure_process()


@pytest.fixture(scope="session")
def pool(tmp_path_factory):
    workers = Pool(tmp_path_factory.mktemp("stores"))
    yield workers
    workers.close()
