"""asyncpool beside other pools: `python -m benchmarks [names...]` (see `--help` and `--list`).

The command starts its own servers. For each scenario it opens every contender, checks its
answer, warms it up and then runs rounds in which the contenders take turns. Figures are medians
over the rounds. Rates drift between runs, so only ratios within one run count.

To add scenarios, give any module of this package a top-level `SCENARIOS` list. They are named
`<module>.<scenario>`, and a module's name selects them all. A new module also needs a place in
docs/performance.md, which `--publish` fills in (see publish.py).

    async def point_query(pool):
        async with pool.acquire() as conn:
            return await conn.fetchval("select name from items where id = $1", 42)

    SCENARIOS = [
        Scenario(
            "point-100",
            "Point query, 100 tasks",
            database=databases.postgres,
            contenders={
                ASYNCPOOL: using(pools.open_asyncpool, point_query),
                ASYNCPG: using(pools.open_asyncpg, point_query),
            },
            load=closed_loop(tasks=100),
            answer="item 42",
        )
    ]

scenario.py   A contender is a function from a URL to an async context manager, which gives the
              subject to measure. `using(open_pool, request)` makes the usual one, whose subject is
              an async function that does one request.
loads.py      A load is `async def load(subject, seconds)`: one round, returning a dict of figures.
              `closed_loop` and `steady_arrivals` drive a request function. For a web server, let
              the contender start the process and give its address, and write a load that runs
              wrk (`loop_name()` says which loop the server should use).
figures.py    The figures that have a heading and a unit: `rate`, `p50`, `p99` and `client_cpu`
              (in seconds), `errors` and others. Any other key is shown under its own name.
              Return `operations`, the round's total, and `server_cpu` is worked out for you;
              `first_error` is a text to show beside the error count.
databases.py  `postgres`, `mariadb`, `sqlite` and others (`distant_*` are 2 ms away), each with
              a table `items(id, name)` of 100,000 rows, whose names are "item <id>".
pools.py      The contenders' names, and how each pool is opened.
"""
