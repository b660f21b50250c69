"""Which Host and Origin headers the server answers. No request is sent."""

import pytest

from tunewell.errors import Refused
from tunewell.serving.access import Access
from tunewell.serving.rejection import Rejected


def answers(host, origin=None, *, allow=(), is_open=False, has_key=False):
    access = Access(allow, "127.0.0.1", is_open=is_open, has_key=has_key)
    try:
        access.check(host, origin)
    except Rejected as rejection:
        assert rejection.status == 403 and "--allow" in rejection.message
        return False
    return True


@pytest.mark.parametrize("host", ["localhost:8000", "LOCALHOST.", "127.0.0.1:9", "[::1]:80", None])
def test_loopback_names_are_answered_on_any_port(host):
    assert answers(host) and answers(host, is_open=True)


@pytest.mark.parametrize(
    "host",
    [
        "a.example",
        "localhost.a.example:8000",
        "127.0.0.1.a.example",
        "a.example@localhost",
        "[",
        "a b",
    ],
)
def test_a_name_that_a_website_could_have_is_refused(host):
    assert not answers(host)
    assert not answers(host, has_key=True)
    assert not answers(host, f"http://{host}", is_open=True)


@pytest.mark.parametrize(
    "host", ["192.0.2.7:8000", "[2001:db8::1]", "my_model:8000", "model.team.svc.cluster.local"]
)
def test_an_open_server_answers_to_addresses_and_containers_names(host):
    assert answers(host, f"http://{host}", is_open=True)
    assert not answers(host)


def test_an_open_server_with_a_key_works_behind_a_proxy():
    assert answers("a.example", "https://a.example", is_open=True, has_key=True)
    assert not answers("a.example", "https://b.example", is_open=True, has_key=True)


def test_only_the_servers_own_page_is_its_origin():
    assert answers("localhost:8000", "http://localhost:8000")
    assert answers("127.0.0.1:8000", "http://localhost:8000")
    for origin in (
        "http://localhost:3000",
        "http://localhost",
        "http://a.example:8000",
        "null",
        "",
    ):
        assert not answers("localhost:8000", origin)


def test_an_allowed_name_brings_its_own_page_and_no_other():
    allow = ["A.example"]
    assert answers("a.example:8443", "https://a.example:8443", allow=allow)
    assert answers("127.0.0.1:8000", "https://a.example", allow=allow)
    assert not answers("a.example", "http://a.example:3000", allow=allow)
    assert not answers("b.a.example", allow=allow)


def test_an_allowed_origin_is_matched_as_browsers_spell_it():
    allow = ["https://App.example:443/", "chrome-extension://abc"]
    assert answers("localhost", "https://app.example", allow=allow)
    assert answers("localhost", "chrome-extension://abc", allow=allow)
    assert not answers("localhost", "http://app.example", allow=allow)
    assert not answers("app.example", allow=allow)
    assert answers("a.example", "null", allow=["*"])


@pytest.mark.parametrize("entry", ["", "*.a.example", "https://a.example/chat", "a,b"])
def test_an_entry_that_could_never_match_is_refused(entry):
    with pytest.raises(Refused, match="neither a host name nor an origin"):
        answers("localhost", allow=[entry])
