"""Fixtures for the tests against real processes."""

import os
import shutil
from contextlib import ExitStack

import pytest
from psycopg import sql

from harness import machine
from harness.cluster import Cluster
from harness.kafka import Kafka, why_unavailable


@pytest.fixture(scope="session")
def cluster():
    """The cluster that tests share. Those that stop, crash or reconfigure one use `make_cluster`."""
    with Cluster(plugins=["pg_outbox"]) as shared:
        yield shared


@pytest.fixture
def db(cluster):
    """A new database with the extension. Roles that the test creates are dropped with it."""
    log_start = len(cluster.log())
    database = cluster.create_database()
    yield database
    print(cluster.log(log_start)[-20000:])
    try:
        database.drop()
        drop_roles(cluster)
    finally:
        assert not cluster.crashes(log_start), "the server crashed"


def drop_roles(cluster):
    with cluster.database() as admin:
        for role in admin.column("SELECT rolname FROM pg_roles WHERE rolname !~ '^(pg_|postgres$)'"):
            admin.execute(sql.SQL("DROP OWNED BY {0}; DROP ROLE {0}").format(sql.Identifier(role)))


@pytest.fixture
def make_cluster():
    """Starts clusters of the test's own. Takes the arguments of `Cluster`."""
    with ExitStack() as stack:

        def make(*args, **kwargs):
            own = stack.enter_context(Cluster(*args, **kwargs))
            stack.callback(lambda: print(own.log()[-20000:]))
            return own

        yield make


@pytest.fixture(scope="session")
def kafka_available():
    if reason := why_unavailable():
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up(f"Kafka cannot be had: {reason}")


@pytest.fixture(scope="session")
def kafka(kafka_available):
    """The broker that tests share. A test that stops or freezes it brings it back."""
    with Kafka() as shared:
        yield shared


@pytest.fixture
def make_kafka(kafka_available):
    """Starts brokers of the test's own. Takes the arguments of `Kafka`."""
    with ExitStack() as stack:
        yield lambda *args, **kwargs: stack.enter_context(Kafka(*args, **kwargs))


@pytest.fixture(scope="session")
def sender_path():
    return machine.program("pg_outbox_sender")


@pytest.fixture
def folder():
    """A folder that the server can write to. `machine.json_lines` reads what a file sink leaves there."""
    path = machine.server_folder()
    yield path
    shutil.rmtree(path)
