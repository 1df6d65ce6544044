import pytest
from hypothesis import settings

from fsdp_dp.following import tensor as following
from tests.support.pool import Pool, configure_process

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
configure_process()


@pytest.fixture(scope="session")
def pool(tmp_path_factory):
    workers = Pool(tmp_path_factory.mktemp("stores"))
    yield workers
    workers.close()


@pytest.fixture(autouse=True)
def following_goes_on():
    """A model's call that left it paused would turn the loop's checks off for good."""
    yield
    paused, following._THREAD.paused = following._THREAD.paused, 0
    assert not paused
