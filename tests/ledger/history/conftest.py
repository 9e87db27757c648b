import pytest

from tests.support.histories import History


@pytest.fixture
async def history(store_config, tmp_path):
    made = History(store_config, tmp_path / "data")
    yield made
    await made.store.close()
