"""Vendors behind TLS, reached directly and through a forward proxy."""

from base64 import b64encode

import pytest

from tests.support.daemon import DidNotStart
from tests.support.native_vendors import MODELS
from tests.support.tls import Tunnels

PASSWORD = "proxy-password"
#: One that is relayed, and one that is translated.
BOTH_PATHS = ("test-model", MODELS["anthropic"])


@pytest.fixture
def tunnels(vendor, tmp_path):
    with Tunnels(vendor.url, tmp_path) as tunnels:
        yield tunnels


@pytest.fixture
def start(start_daemon, tunnels):
    def start(url=tunnels.url, **env):
        upstreams = [
            {"vendor": "anthropic", "base_url": url, "api_key": "vendor-key", "models": "claude-*"},
            {"vendor": "openai", "base_url": f"{url}/v1", "api_key": "vendor-key"},
        ]
        usual = {
            "SSL_CERT_FILE": str(tunnels.certificate),
            "HTTPS_PROXY": f"http://ops:{PASSWORD}@127.0.0.1:{tunnels.proxy_port}",
        }
        return start_daemon(upstreams=upstreams, env=usual | env)

    return start


def test_calls_tunnel_through_the_proxy_or_cost_nothing(start, tunnels, vendor):
    daemon = start()
    tunnels.answer = "407 Proxy Authentication Required"
    for model in BOTH_PATHS:
        turned_away = daemon.chat("early", model=model, max_tokens=50)
        assert turned_away.status_code == 502
        assert "Proxy" in turned_away.json()["error"]["message"]
    assert [call["state"] for call in daemon.calls("early")] == ["released"] * 2
    assert not vendor.seen

    tunnels.answer = "200 OK"
    tunnels.asked.clear()
    for model in BOTH_PATHS:
        for stream in (False, True):
            assert daemon.chat("t", model=model, max_tokens=50, stream=stream).status_code == 200

    assert [call["state"] for call in daemon.calls("t")] == ["settled"] * 4
    assert len(vendor.seen) == 4
    assert len(tunnels.asked) == 2, "each path keeps its tunnel"
    for head in tunnels.asked:
        assert head.startswith(f"CONNECT {tunnels.url.removeprefix('https://')} ")
        assert b64encode(f"ops:{PASSWORD}".encode()).decode() in head
        assert "vendor-key" not in head
    assert not any("Proxy-Authorization" in seen.headers for seen in vendor.seen)
    assert PASSWORD not in daemon.log()


def test_no_proxy_and_plain_http_go_direct(start, tunnels, vendor):
    for daemon in (start(NO_PROXY="example.test, 127.0.0.1"), start(vendor.url)):
        assert daemon.chat("t").status_code == 200

    assert len(vendor.seen) == 2
    assert not tunnels.asked


def test_a_vendor_whose_certificate_is_not_trusted_gets_nothing(start, vendor):
    daemon = start(HTTPS_PROXY="", SSL_CERT_FILE="")

    response = daemon.chat("t")

    assert response.status_code == 502
    assert "Certificate" in response.json()["error"]["message"]
    assert [call["state"] for call in daemon.calls("t")] == ["released"]
    assert not vendor.seen


@pytest.mark.parametrize("address", ["socks5://ops:{}@127.0.0.1:1", "ops:{}@127.0.0.1:port"])
def test_an_unusable_proxy_is_named_at_start_without_its_password(start, address):
    with pytest.raises(DidNotStart) as refusal:
        start(HTTPS_PROXY=address.format(PASSWORD))

    assert refusal.value.returncode == 2
    assert "HTTPS_PROXY must be" in refusal.value.log
    assert PASSWORD not in refusal.value.log
