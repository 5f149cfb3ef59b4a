"""Options as people write them."""

import dataclasses
import os
import re
from datetime import timedelta
from pathlib import Path

import pytest

from asyncpool import Config, ConfigError, Options, create_pool, from_env
from tests.core.fakes import BareConnector, FakeConnector

URL = "postgresql://app:hunter2@127.0.0.1/orders"


def config(**options):
    return create_pool(FakeConnector(), **options).config


@pytest.mark.parametrize(
    ("name", "written", "meant"),
    [
        ("max_size", 5, 5),
        ("max_size", " 5\n", 5),
        ("max_waiters", "none", None),
        ("acquire_timeout", 0.5, 0.5),
        ("acquire_timeout", "0.5", 0.5),
        ("acquire_timeout", timedelta(milliseconds=500), 0.5),
        ("acquire_timeout", "500ms", 0.5),
        ("max_lifetime", "30 min", 1800),
        ("max_lifetime", "1H", 3600),
        ("max_lifetime", "Off", None),
        ("max_lifetime", float("inf"), None),
        ("reset", "Transaction ", "transaction"),
        ("pipelining", "no", False),
    ],
)
def test_accepted_forms(name, written, meant):
    assert getattr(config(**{name: written}), name) == meant


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("max_size", value) for value in (0, -1, 2.5, True, "many", None)),
        *(("acquire_timeout", value) for value in (-1, "soon", float("nan"), False)),
        ("max_lifetime", 0),
        ("min_idle", 11),
        ("min_total", 11),
        ("reset", "none"),
        ("init", "SET x = 1"),
        ("settings", ["a"]),
        ("pgbouncer", "maybe"),
        ("name", " "),
    ],
)
def test_a_bad_value_is_an_error_that_names_the_option(name, value):
    with pytest.raises(ConfigError, match=f"^{name} "):
        config(**{name: value})


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("pool_size", "max_size"),
        ("maxLifetime", "max_lifetime"),
        ("connectionTimeout", "acquire_timeout"),
        ("poolMaximumCheckoutTime", "max_checkout_time"),
        ("min_size", "min_idle"),
        ("idle_timout", "idle_timeout"),
    ],
)
def test_an_unknown_option_names_the_right_one(written, meant):
    with pytest.raises(ConfigError, match=f"unknown option '{written}'; did you mean '{meant}'"):
        config(**{written: 5})


def test_derived_defaults():
    assert config(max_size=5).min_idle == 5
    assert config(max_idle=3).min_idle == 3
    assert config(max_size=2, max_idle=3).min_idle == 2
    assert config(pgbouncer=True).reset == "transaction"
    assert config().name != config().name


def test_a_connector_refuses_what_it_would_ignore():
    with pytest.raises(ConfigError, match="BareConnector does not support settings"):
        create_pool(BareConnector(), settings={"a": 1})


def test_no_password_is_shown():
    pool = create_pool(URL, connect_args={"password": "hunter2"})
    with pytest.raises(ConfigError) as caught:
        pool.reconfigure(connect_args="password=hunter2")
    assert "hunter2" not in f"{pool!r} {pool.config!r} {pool.stats()!r} {caught.value}"


def test_every_option_is_typed_and_documented():
    names = {field.name for field in dataclasses.fields(Config)} - {"_given"}
    assert names == set(Options.__annotations__)
    manual = (Path(__file__).parents[2] / "docs" / "options.md").read_text()
    assert names <= set(re.findall(r"^\| `(\w+)` \|", manual, re.MULTILINE))


@pytest.fixture
def environ(monkeypatch):
    monkeypatch.setattr(os, "environ", {"DATABASE_URL": f'"{URL}?max_size=2&min_idle=1"\n'})
    return os.environ


def test_the_environment_overrides_keywords_which_override_the_url(environ):
    environ.update(ASYNCPOOL_MAX_SIZE='"7"', ASYNCPOOL_KEEPALIVE="off", ASYNCPOOL_MAX_USES="")
    chosen = from_env(max_size=3, min_idle=2).config
    assert (chosen.max_size, chosen.min_idle, chosen.keepalive) == (7, 2, None)


def test_only_a_pair_of_quotes_is_taken_off_a_variable(environ):
    environ["ASYNCPOOL_PING_QUERY"] = "select 'a'"
    assert from_env().config.ping_query == "select 'a'"


def test_the_urls_own_variable_is_not_an_option(environ):
    environ["ASYNCPOOL_URL"] = f"{URL}?max_size=4"
    assert from_env("ASYNCPOOL_URL").config.max_size == 4


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("DATABASE_URL", ""),
        ("DATABASE_URL", " '' "),
        ("ASYNCPOOL_POOL_SIZE", "5"),
        ("ASYNCPOOL_MAX_SIZE", "lots"),
    ],
)
def test_a_bad_variable_is_named(environ, name, value):
    environ[name] = value
    with pytest.raises(ConfigError, match=name):
        from_env()


def test_a_missing_variable_is_named(environ):
    with pytest.raises(ConfigError, match="ORDERS_URL is not set"):
        from_env("ORDERS_URL")
