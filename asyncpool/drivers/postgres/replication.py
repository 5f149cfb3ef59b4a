"""Asking a primary or a standby where it is in the write-ahead log. Any role may ask."""

from __future__ import annotations

import re
from typing import NamedTuple

#: How a standby refuses what a primary allows: feature_not_supported (an unlogged table),
#: object_not_in_prerequisite_state (a WAL function) and read_only_sql_transaction (txid_current).
_STANDBY_REFUSALS = ("0A000", "55000", "25006")
# libpq gives no SQLSTATE for a login.
_SERVER_FULL = re.compile("too many (connections|clients)|remaining connection slots")
_MOST_TRANSACTIONS_COMPARED = 2000
_WAL_PAGE = 8192

# On a primary this is the insert position, as an asynchronous commit returns before it is
# written or flushed. It is read after the statement's snapshot, and so covers all commits in that.
# A standby shows the timeline that it streams to pg_read_all_stats alone. Other roles get the one
# in its control file, which is never too new. One column is the quickest to decode.
_STATUS_QUERY = """SELECT pg_catalog.format('%s %s %s %s %s %s %s %s %s %s %s',
    pg_catalog.encode(pg_catalog.timestamptz_send(pg_catalog.pg_postmaster_start_time()), 'hex'),
    (pg_catalog.pg_control_system()).system_identifier, standby,
    CASE WHEN standby THEN GREATEST(
            (pg_catalog.pg_control_checkpoint()).timeline_id,
            (pg_catalog.pg_control_recovery()).min_recovery_end_timeline,
            (pg_catalog.pg_stat_get_wal_receiver()).received_tli
        )::text ELSE pg_catalog.pg_walfile_name(pg_catalog.pg_current_wal_insert_lsn()) END,
    pg_catalog.txid_current_snapshot(), {has_commits},
    CASE WHEN standby THEN pg_catalog.pg_last_wal_replay_lsn()
        ELSE pg_catalog.pg_current_wal_insert_lsn() END - '0/0',
    CASE WHEN standby THEN pg_catalog.pg_last_wal_receive_lsn()
        ELSE pg_catalog.pg_current_wal_flush_lsn() END - '0/0',
    CASE WHEN standby THEN pg_catalog.pg_is_wal_replay_paused() END,
    pg_catalog.date_part('epoch', CASE WHEN standby THEN pg_catalog.pg_last_xact_replay_timestamp()
        ELSE pg_catalog.now() END),
    pg_catalog.current_database()
) FROM pg_catalog.pg_is_in_recovery() AS standby"""
_PLAIN_STATUS_QUERY = _STATUS_QUERY.format(has_commits="NULL")
PREPARE_STATUS = f"PREPARE asyncpool_wal_status AS {_PLAIN_STATUS_QUERY}"

# A standby can have every commit and still be short of the insert position, for up to 15 seconds:
# that may lie past a page header, or past an open transaction's WAL, which nobody has flushed.
# So this asks whether each transaction that had ended on the primary has ended here.
_HAS_COMMITS = """CASE WHEN pg_catalog.pg_last_wal_replay_lsn() - '0/0'
        BETWEEN {flushed} AND {position} - 1 THEN (
    SELECT CASE WHEN pg_catalog.txid_snapshot_xmax(here) >= {xmax}
        AND pg_catalog.txid_snapshot_xmin(here) >= {xmax} - {most} THEN NOT EXISTS (
            SELECT FROM pg_catalog.generate_series(pg_catalog.txid_snapshot_xmin(here), {xmax} - 1)
                AS id WHERE pg_catalog.txid_visible_in_snapshot(id, '{snapshot}')
                AND pg_catalog.txid_status(id) = 'in progress'
    ) END FROM pg_catalog.txid_current_snapshot() AS here
) END"""


class WalStatus(NamedTuple):
    """One server's answer. Positions are byte offsets in the log."""

    server: str  # when it was started, which tells it from other servers and from its other runs
    cluster: str
    database: str
    is_standby: bool
    timeline: int
    snapshot: str  # a primary's stays the same until a transaction ends
    has_commits: bool  # a standby has all those of the primary's status that it was asked about
    position: int  # inserted on a primary, replayed on a standby
    flushed: int  # on a standby: received
    is_paused: bool
    clock: float  # the primary's: now, or on a standby at the last commit that it has replayed

    @classmethod
    def parse(cls, answer: str) -> WalStatus:
        server, cluster, standby, timeline, snapshot, has_commits, *rest = answer.split(" ", 10)
        position, flushed, paused, clock, database = rest
        return cls(
            server,
            cluster,
            database,
            standby == "t",
            int(timeline) if standby == "t" else int(timeline[:8], 16),
            snapshot,
            has_commits == "t",
            int(position or 0),
            int(flushed or 0),
            paused == "t",
            float(clock or 0),
        )

    def continues(self, earlier: WalStatus) -> bool:
        """Whether this is the same run of the same server, which still has all that it had."""
        is_same = self.server == earlier.server and self.is_standby == earlier.is_standby
        return is_same and self.position >= earlier.position

    def has_replayed_all(self, earlier: WalStatus) -> bool:
        """Whether a standby has replayed all that it can of what it had received `earlier`."""
        # A primary that crashed may have sent only the first pages of its last record.
        is_still = (self.position, self.flushed) == (earlier.position, earlier.flushed)
        is_cut_off = is_still and self.flushed % _WAL_PAGE == 0 and not self.is_paused
        return self.position >= earlier.flushed or is_cut_off

    def why_not_standby_of(self, primary: WalStatus) -> str | None:
        """Why the positions of this server say nothing about `primary`'s commits, if so."""
        if self.cluster != primary.cluster:
            return "it belongs to another cluster"
        if not self.is_standby:
            is_primary = self.server == primary.server
            return "it is the primary itself" if is_primary else "it is no standby, or was promoted"
        if self.database != primary.database:
            return "its URL names another database"
        if self.timeline != primary.timeline:
            return f"it is on timeline {self.timeline}, and the primary on {primary.timeline}"
        return None


def status_query(primary: WalStatus | None, is_prepared: bool) -> str:
    """Gives a `WalStatus`. A standby also says if it has the commits of `primary`."""
    if primary is None or primary.flushed >= primary.position:
        return "EXECUTE asyncpool_wal_status" if is_prepared else _PLAIN_STATUS_QUERY
    has_commits = _HAS_COMMITS.format(
        flushed=primary.flushed,
        position=primary.position,
        snapshot=primary.snapshot,
        xmax=int(primary.snapshot.split(":")[1]),
        most=_MOST_TRANSACTIONS_COMPARED,
    )
    return _STATUS_QUERY.format(has_commits=has_commits)


def needs_primary(error: BaseException) -> bool:
    """Tell whether a statement that a standby refused may work on the primary."""
    return getattr(error, "sqlstate", None) in _STANDBY_REFUSALS


def is_server_full(error: BaseException) -> bool:
    """Tell whether a login was refused for a limit on connections."""
    return getattr(error, "sqlstate", None) == "53300" or bool(_SERVER_FULL.search(str(error)))
