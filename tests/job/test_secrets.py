import pytest

from tunewell import Refused
from tunewell.job import secrets

BODY = "aBcDeFgHiJkLmNoPqRsTuVwXyZaBcDeFgH"


@pytest.mark.parametrize(
    "token",
    [f"hf_{BODY}", f"hf_{BODY[:24]}", f"hf_oauth_{BODY}.{BODY}-x", f"hf_jwt_{BODY}.{BODY}_x"],
)
def test_a_hub_token_is_refused_and_redacted_in_each_spelling(token):
    with pytest.raises(Refused, match="holds a Hub token"):
        secrets.refuse_tokens({"model": token})
    assert secrets.is_secret("NOTE", token)
    assert secrets.redact(f"401 for '{token}' here") == "401 for '***' here"


@pytest.mark.parametrize(
    "name", ["hf_hub_download_with_a_long_name", "data/hf_distilbertbaseuncased", f"rlhf_{BODY}"]
)
def test_a_name_that_only_starts_like_a_token_is_left_alone(name):
    assert not secrets.is_secret("NOTE", name) and secrets.redact(name) == name
