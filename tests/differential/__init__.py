"""Random programs of leases must give the same results on a pool as on the bare driver.

Each program runs twice, on identical databases: through a pool of one or two connections, and on
a new bare connection for each lease. Every result, every error and the committed data are compared.
Other programs have bursts of concurrent `pool.reader()` calls. Each of those is compared with a
read-only transaction on a new connection.

    program.py      what a program is made of
    generate.py     a seed and a vocabulary make a program
    databases/      for each database: its vocabulary of SQL, and the other client that migrates,
                    kills and inspects
    drivers/        for each driver: how it carries out a step
    run.py          walks through a program: on the pool in pooled.py, and without it in bare.py
    outcome.py      what a run notes of each step
    allowed.py      the few differences that are legitimate
    compare.py      finds the first difference that is not
    shrink.py       makes a failing program short

Nothing depends on the clock: a statement is cancelled once the server shows it running, and a
connection is dead before the next step starts.

By default each driver runs a few dozen seeds. For a long run, give a count and a first seed:

    DIFFERENTIAL_COUNT=5000 DIFFERENTIAL_SEED=1000 pytest tests/differential -k psycopg

A failure prints its seed and a shrunk program. To run that again, or an edited copy, save the
`Program(...)` in a file:

    DIFFERENTIAL_REPLAY=program.txt pytest tests/differential -k psycopg
"""
