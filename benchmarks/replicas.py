"""What routing a read to a standby costs. All the servers share one machine, so none adds speed.

The peer reads from one standby and checks nothing, so its answers may be stale.
"""

from . import databases, pools
from .loads import closed_loop
from .pools import ASYNCPG
from .postgres import ID, NAME, POINT
from .reader import read, read_asyncpg
from .scenario import ASYNCPOOL, Scenario, using, with_tasks

ON_A_STANDBY = f"{ASYNCPG} on a standby"
NO_REPLICAS = "our reader with no replicas"


async def read_with_lag(pool):
    return (await pool.reader(max_lag=5).fetchrow(POINT, ID))[0]


def compare(name, title, tasks, database, route=lambda url: url):
    def open_ours(url):
        return pools.open_asyncpool(url, replicas=[route(each) for each in databases.standbys()])

    def open_theirs(url):
        return pools.open_asyncpg(route(databases.standbys()[0]))

    contenders = {
        ASYNCPOOL: using(open_ours, read),
        "asyncpool, max_lag=5": using(open_ours, read_with_lag),
        NO_REPLICAS: using(pools.open_asyncpool, read),
        ON_A_STANDBY: using(open_theirs, read_asyncpg),
    }
    title = with_tasks(title, tasks)
    return Scenario(name, title, contenders, closed_loop(tasks), database, answer=NAME)


DISTANT = (databases.distant_postgres, databases.distant)

SCENARIOS = [
    compare("read-100", "A read with two replicas", 100, databases.postgres),
    compare("read-2ms-100", "A read with two replicas over 2 ms", 100, *DISTANT),
    compare("read-2ms-1", "A read with two replicas over 2 ms", 1, *DISTANT),
]
