"""The `redis` setting: its forms, and that no error shows a part of it."""

import traceback
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hybridrec import Settings
from hybridrec.redis_url import parse_redis_url


@pytest.mark.parametrize(
    ("text", "addresses", "service_name", "options"),
    [
        ("redis://cache", [("cache", 6379)], None, {}),
        ("redis://[::1]:7000/3", [("::1", 7000)], None, {"db": "3"}),
        ("redis://u:p%25@a:1,b/", [("a", 1), ("b", 6379)], None, {"username": "u", "password": "p%"}),
        ("rediss://a?ssl_ca_certs=/ca@2.pem", [("a", 6379)], None, {"ssl_ca_certs": "/ca@2.pem"}),
        (
            "redis+sentinel://:p/1@a,b:2/shop/4?sentinel_password=s@t",
            [("a", 26379), ("b", 2)],
            "shop",
            {"password": "p/1", "db": "4", "sentinel_password": "s@t"},
        ),
    ],
)
def test_url_forms_are_parsed(text, addresses, service_name, options):
    url = parse_redis_url(text)
    assert list(url.addresses) == addresses
    assert url.service_name == service_name
    assert url.options == options
    assert url.uses_tls == text.startswith("rediss")


@given(password=st.text("ab1/@?#:=&[],+", min_size=1), is_encoded=st.booleans())
def test_password_may_hold_any_delimiter(password, is_encoded):
    written_password = quote(password, safe="") if is_encoded else password
    settings = Settings(redis=f"redis://user:{written_password}@cache:7000/0")
    assert settings.redis_address == "cache:7000"
    assert settings.redis_url.options["password"] == password


@pytest.mark.parametrize(
    "text",
    [
        "redis://:Zq7/Xw9",
        "redis://user:Zq7/Xw9@cache:port",
        "redis://:Zq7/Xw9@cache:99999",
        "redis://cache?Zq7=Xw9",
        "redis://:Zq7[Xw9@cache/zero",
        "redis+sentinel://:Zq7/Xw9@cache",
        "Zq7://Xw9@cache",
    ],
)
def test_invalid_url_is_refused_without_being_quoted(text):
    with pytest.raises(ValueError, match="must") as error_info:
        Settings(redis=text)
    report = "".join(traceback.format_exception(error_info.value))
    assert "Zq7" not in report
    assert "Xw9" not in report
