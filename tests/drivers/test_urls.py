"""URLs as people write them."""

import enum
import re
import traceback
from pathlib import Path
from urllib.parse import quote, unquote

import pydantic
import pytest
import sqlalchemy
from hypothesis import example, given, settings
from hypothesis import strategies as st

import asyncpool
from asyncpool.base.errors import ConfigError
from asyncpool.drivers.urls import Host, clean_url, parse_server_url, parse_sqlite_url, scheme_of

URL = "postgresql://app:secret@db:5433/orders"


class Urls(str, enum.Enum):  # noqa: UP042 - str() of this kind gives the member's name
    MAIN = URL


@pytest.mark.parametrize(
    "written",
    [
        URL,
        f"  {URL}\r\n",
        f'"{URL}"\n',
        f"' {URL}'",
        f"\ufeff{URL}",
        f"JDBC:{URL}",
        URL.replace("postgresql", "PostgreSQL"),
        URL.encode(),
        Urls.MAIN,
        sqlalchemy.make_url(URL),
        pydantic.PostgresDsn(URL),
        pydantic.SecretStr(URL),
        pydantic.Secret[pydantic.PostgresDsn](pydantic.PostgresDsn(URL)),
    ],
)
def test_every_way_to_write_a_url_cleans_to_the_same_text(written):
    assert clean_url(written) == URL


@settings(deadline=None, database=None)
@given(st.lists(st.sampled_from([*"'\" \n\ufeff", "jdbc:", "Postgres://h", "?ssl=true"])))
def test_cleaning_is_idempotent(pieces):
    try:
        cleaned = clean_url("".join(pieces))
    except ConfigError as error:
        assert "empty" in str(error)
    else:
        assert clean_url(cleaned) == cleaned


@pytest.mark.parametrize(
    ("url", "word"), [(None, "None"), ("", "empty"), (' ""\n', "empty"), ({"a": 1}, "dict")]
)
def test_a_missing_url_is_named(url, word):
    with pytest.raises(ConfigError, match=word):
        clean_url(url)


@pytest.mark.parametrize(
    ("url", "scheme"),
    [
        ("postgresql+psycopg_async://h", "postgresql+psycopg_async"),
        ("sqlite://", "sqlite"),
        ("file:app.db", "file"),
    ],
)
def test_scheme(url, scheme):
    assert scheme_of(url) == scheme


@pytest.mark.parametrize("url", ["app.db", "db:5432/x", "app:pw@db/x"])
def test_a_url_without_a_scheme_gets_advice(url):
    with pytest.raises(ConfigError, match="sqlite:///app"):
        scheme_of(url)


@pytest.mark.parametrize(
    ("rest", "hosts"),
    [
        ("", []),
        ("app@/orders", []),
        (":5433/orders", [("", 5433)]),
        ("?port=5433", [("", 5433)]),
        ("my_db.internal.", [("my_db.internal.", None)]),
        ("a:1,b,[::1]:3/orders", [("a", 1), ("b", None), ("::1", 3)]),
        ("[fe80::1%25eth0]", [("fe80::1%eth0", None)]),
        ("%2Frun%2FMy%20Pg:5433/orders", [("/run/My Pg", 5433)]),
        ("localhost:7/orders?host=/cloudsql/a:b:c", [("/cloudsql/a:b:c", 7)]),
        ("/orders?host=a:1&host=b:2", [("a", 1), ("b", 2)]),
        ("/orders?host=a,b&port=1,2", [("a", 1), ("b", 2)]),
        ("a:9,b/orders?port=1", [("a", 1), ("b", 1)]),
        ("/orders?host=::1", [("::1", None)]),
    ],
)
def test_hosts(rest, hosts):
    assert parse_server_url(f"postgresql://{rest}").hosts == tuple(Host(*host) for host in hosts)


@pytest.mark.parametrize(
    ("rest", "complaint"),
    [
        ("db:0", "port"),
        ("db:65536", "port"),
        ("db:${PORT}", "port"),
        ("${HOST}/x", "host"),
        ("::1/x", "brackets"),
        ("a,,b", "empty entry"),
        ("?host=a,b&port=1,2,3", "3 ports for 2 hosts"),
        ("db/x?sslmode", "name=value"),
        ("db/x%00y", "NUL"),
        ("db/x\nOTHER=1", "line break"),
        ("app:100%ab@db", "%25"),
        ("app:***@db", "URL object"),
        ("app:12/x@db", "percent-encode"),
        ("app:12?user=x@db", "percent-encode"),
        ("app:12/a?user=x@db/orders", "percent-encode"),
    ],
)
def test_malformed_server_urls(rest, complaint):
    with pytest.raises(ConfigError, match=complaint):
        parse_server_url(f"postgresql://{rest}")


def test_parameters_are_sorted_by_who_reads_them():
    url = parse_server_url(
        "mysql://db:1/x?user=me@corp&password=a+b&dbname=y&max_size=5&pool_size=6&options=-c+a%3Db"
    )
    assert (url.user, url.password, url.database) == ("me@corp", "a+b", "y")
    assert url.pool_options == {"max_size": "5", "pool_size": "6"}
    assert url.parameters == {"options": "-c a=b"}


@pytest.mark.parametrize("scheme", ["postgresql", "postgresql+psycopg", "mysql"])
@pytest.mark.parametrize(
    "form",
    [
        "127.0.0.1/db?connect_timeout=10{}password=hunter2",
        "127.0.0.1/db?user=app{}password=hunter2",
        "127.0.0.1/db?user=app{}PWD=hunter2",
        "127.0.0.1/db?application_name=a{}pasword=hunter2",
        "127.0.0.1/db?options=-c%20work_mem%3D1MB{}sslpassword=hunter2",
        "127.0.0.1/db?user=app&password{}hunter2==",
        "127.0.0.1/db{}password=hunter2",
        "127.0.0.1:1{}password=hunter2",
        "app{}password=hunter2@127.0.0.1/db",
    ],
)
def test_a_mistyped_separator_never_shows_the_password(scheme, form):
    for typo in ["", "&amp;", "%26", "%3F", *"?&;,:/#@+ \\|"]:
        try:
            url = parse_server_url(f"{scheme}://{form.format(typo)}")
            asyncpool.create_pool(f"{scheme}://{form.format(typo)}")
        except ConfigError as error:
            assert "hunter2" not in "".join(traceback.format_exception(error, limit=0))
        else:  # not a typo in this place
            others = [value for name, value in url.parameters.items() if name != "sslpassword"]
            assert "hunter2" not in repr([url, others])


@pytest.mark.parametrize("typo", [*";,/?#@=&|\\ ", "\N{FULLWIDTH COLON}"])
def test_a_mistyped_colon_does_not_put_the_password_in_the_user_name(typo):
    with pytest.raises(ConfigError) as caught:
        parse_server_url(f"postgresql://app{typo}hunter2@db/orders")
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("rest", ["a.db&password=hunter2", "a.db?timeout=1;password=hunter2"])
def test_nor_does_a_sqlite_url_show_one(rest):
    with pytest.raises(ConfigError, match="separators"):
        parse_sqlite_url(f"sqlite:///{rest}")


@pytest.mark.parametrize(
    "rest",
    [
        "db/x?options=-c%20app.secret%3D1%20-c%20password_encryption%3Dmd5",
        "db/passwords?application_name=reset-password:worker",
        "db/x?password=a;password=b",
        "db/x?init_command=SET%20%40secret%3D1",
        "db.example.com:5432/x?user=me@corp",
        "db:5432/x?user=me&password=p@ss",
        "me%40corp@db/x",
    ],
)
def test_what_only_resembles_a_typo_is_accepted(rest):
    assert parse_server_url(f"postgresql://{rest}").hosts[0].name.startswith("db")


@pytest.mark.parametrize(
    ("rest", "user", "database"),
    [
        ("db:5432/x?user=me@corp", "me@corp", "x"),
        ("db:5432/x?user=me&application_name=api@1.2", "me", "x"),
        ("db:5432/x?password=p@ss", None, "x"),
        ("me@corp.example@db/x", "me@corp.example", "x"),
        ("me@db@db.example:5432/x", "me@db", "x"),
        ("me@corp@db/x?password=secret", "me@corp", "x"),
        ("o'neil@db/x", "o'neil", "x"),
        ("me@db/x@y", "me", "x@y"),
        ("/x@y?host=db", None, "x@y"),
    ],
)
def test_raw_characters_that_cannot_be_part_of_a_password(rest, user, database):
    url = parse_server_url(f"postgresql://{rest}")
    assert (url.user, url.database, url.hosts[0].name[:2]) == (user, database, "db")


@pytest.mark.parametrize("database", ["a?b", "a%41", "a@b c", None])
def test_a_sqlalchemy_url_keeps_its_database(database):
    built = sqlalchemy.URL.create("mysql", "app", "p?w", "db", 1, database, {"charset": "utf8"})
    url = parse_server_url(built)
    assert (url.database, url.password, url.parameters) == (database, "p?w", {"charset": "utf8"})


def test_repr_shows_no_secret():
    shown = repr(parse_server_url("postgresql://app:hunter@db/x?sslpassword=hunter"))
    assert "app" in shown
    assert "hunter" not in shown


@pytest.mark.parametrize("password", ["p@ss", "p#ss", "@#@:", "50%", "a[b]", "a b+c,d"])
def test_raw_passwords_that_have_one_reading_work(password):
    url = parse_server_url(f"postgresql://app:{password}@db/orders")
    assert (url.password, url.hosts, url.database) == (password, (Host("db"),), "orders")


@settings(deadline=None, database=None)
@given(st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1))
def test_any_encoded_password_survives(password):
    by_hand = f"postgresql://app:{quote(password, safe='')}@db"
    built = sqlalchemy.URL.create("postgresql", "app", password, "db")
    assert parse_server_url(by_hand).password == parse_server_url(built).password == password


@settings(max_examples=1000, deadline=None, database=None)
@given(
    st.lists(st.sampled_from([*"@#/?:&=,[]% \n\udcff", "%ff", "Zq", "7931", "user=", "host="])),
    st.sampled_from(["db", "db:5433/orders", "db/orders?sslmode=require"]),
)
@example(["7931", "/", "Zq"], "db")
@example(["Zq", "@", "Zq", "?", "host=", "Zq"], "db")
def test_a_raw_password_never_shows_and_never_moves_the_host(pieces, tail):
    password = "".join(pieces)
    if re.search(r"/.*\?(.*&)?user=", password, re.S) and tail == "db":
        return  # the well-formed host:port/database?user=name@domain
    try:
        url = parse_server_url(f"postgresql://app:{password}@{tail}")
    except ConfigError as error:
        assert error.__cause__ is error.__context__ is None
        shown = repr(error)
    else:
        assert [host.name for host in url.hosts] == ["db"]
        assert (url.password or "") == unquote(password)
        shown = repr(url)
    assert not re.search("Zq|7931", shown, re.I)


@pytest.mark.parametrize(
    ("url", "path"),
    [
        ("sqlite:///app.db", "app.db"),
        ("sqlite+aiosqlite:///./app.db", "app.db"),
        ("sqlite:////abs/app.db", "/abs/app.db"),
        ("sqlite:///my café #1.db", "my café #1.db"),
        ("sqlite:///my%20caf%C3%A9+.db", "my café+.db"),
        ("sqlite:///file:app.db?uri=true", "app.db"),
        ("sqlite:///file:///abs/app.db?uri=true", "/abs/app.db"),
        ("jdbc:sqlite:app.db", "app.db"),
        ("file:app.db#fragment", "app.db"),
        ("file:/abs/app.db", "/abs/app.db"),
        ("file:///abs/app.db", "/abs/app.db"),
        ("file://localhost/abs/app.db", "/abs/app.db"),
        (Path("what? 100%41 é'.db "), "what? 100%41 é'.db "),
        (Path("/abs/app.db"), "/abs/app.db"),
        (sqlalchemy.URL.create("sqlite", database="a b?%41.db"), "a b?%41.db"),
        (sqlalchemy.make_url("sqlite:///file:app.db?uri=true"), "app.db"),
    ],
)
def test_sqlite_files(url, path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    parsed = parse_sqlite_url(url)
    assert parsed.path == str(tmp_path / path)
    assert not (parsed.in_memory or parsed.read_only or parsed.parameters)


@pytest.mark.parametrize(
    "url",
    [
        "sqlite://",
        "sqlite:///",
        "sqlite:///:memory:",
        "sqlite://:memory:",
        "sqlite::memory:",
        "file::memory:?cache=shared",
        "file:name?mode=memory",
        "sqlite:///file:name?mode=memory&uri=true",
        Path(":memory:"),
        sqlalchemy.make_url("sqlite:///:memory:"),
    ],
)
def test_sqlite_in_memory(url):
    assert parse_sqlite_url(url).in_memory


def test_sqlite_parameters_are_sorted_by_who_reads_them():
    url = parse_sqlite_url("file:app.db?mode=ro&vfs=unix&timeout=3&max_size=2")
    assert url.read_only
    assert url.uri_parameters == {"mode": "ro", "vfs": "unix"}
    assert url.parameters == {"timeout": "3"}
    assert url.pool_options == {"max_size": "2"}


@pytest.mark.parametrize(
    ("url", "complaint"),
    [("sqlite://app.db", "three slashes"), ("file:a?mode=r", "ro, rw"), (URL, "sqlite:")],
)
def test_malformed_sqlite_urls(url, complaint):
    with pytest.raises(ConfigError, match=complaint):
        parse_sqlite_url(url)
