import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.conftest import TEST_MODEL
from tests.support.daemon import Daemon


@pytest.fixture
def start_daemons(vendor, tmp_path_factory):
    """Starts several daemons at once, each with its own data directory, and kills what is left."""
    with contextlib.ExitStack() as running:

        def start(count, **config):
            upstreams = [
                {"vendor": "anthropic", "base_url": vendor.url, "models": ["test-claude"]},
                {"vendor": "openai", "base_url": f"{vendor.url}/v1"},
            ]
            defaults = {
                "upstreams": [{**each, "api_key": "vendor-key"} for each in upstreams],
                "prices": {name: dict(TEST_MODEL) for name in ("test-model", "test-claude")},
            }

            def one(directory):
                daemon = Daemon(defaults | config, directory)
                running.callback(daemon.kill)
                return daemon

            directories = [tmp_path_factory.mktemp("daemon") for _ in range(count)]
            with ThreadPoolExecutor(count) as pool:
                return list(pool.map(one, directories))

        yield start
