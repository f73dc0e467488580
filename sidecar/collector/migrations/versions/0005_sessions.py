"""Indexes for filters within a session."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.create_index("calls_by_session_and_facet", "calls", [sa.text("(~session)"), "facet", "time_us", "position"])
    failed = sa.text("result = 'FAIL'")
    op.create_index(
        "calls_that_failed_by_session",
        "calls",
        ["session", "result", "time_us", "position", "facet"],
        sqlite_where=failed,
        postgresql_where=failed,
    )
