"""Discovery through a real etcd, which is Dynamo's default."""

from pathlib import Path

import pytest

from dynamo_graphtok.local import Cluster, Model, free_ports
from tests.discovery.outage import assert_quiet_during_outage, status
from tests.discovery.servers import Etcd, certificates
from tests.support.families import folder
from tests.support.pair import QUIET

FLAGS = ["--router-mode", "kv", "--graphtok-verify-share", "0"]


@pytest.fixture
def cluster():
    with Cluster(QUIET | {"DYN_DISCOVERY_BACKEND": "etcd"}) as cluster:
        yield cluster


def serve(cluster, *flags, **variables):
    """Start a worker and a frontend, which alone gets `variables`."""
    worker = cluster.scripted_worker(Model("m", folder("smollm2")), kv_cache_tokens=10_000)
    frontend = cluster.frontend(flags=[*FLAGS, *flags], env=variables)
    cluster.wait_until(lambda: frontend.serves(["m"]), 300)
    assert status(frontend) == 200
    return worker, frontend


def test_workers_come_and_go_through_an_outage_and_a_served_indexer_stays_registered(cluster):
    def indexers():
        return (etcd.control("get", "--prefix", "--keys-only", "v1/") or "").count("kv_indexer_query")

    etcd = Etcd(cluster)
    cluster.env |= {
        "ETCD_ENDPOINTS": etcd.url,
        "ETCD_LEASE_TTL": "600",
    }  # so that the worker lives through it
    dead = f"http://127.0.0.1:{free_ports()[0]}"
    worker, frontend = serve(cluster, "--serve-indexer", ETCD_ENDPOINTS=f"{dead},{etcd.url}")
    stock = cluster.frontend(stock=True, flags=["--router-mode", "kv", "--use-remote-indexer"])
    cluster.wait_until(lambda: stock.serves(["m"]) and status(stock) == 200, 300)
    stock.process.stop()

    assert_quiet_during_outage(etcd, frontend)
    cluster.scripted_worker(Model("late", folder("smollm2")))
    cluster.wait_until(lambda: status(frontend, "late") == 200 and indexers() == 2, 200)
    for lease in etcd.control("lease", "list").splitlines()[1:]:
        if "kv_indexer" in etcd.control("lease", "timetolive", "--keys", lease):
            assert etcd.control("lease", "revoke", lease)
    cluster.wait_until(lambda: indexers() == 2)
    worker.process.stop()
    cluster.wait_until(lambda: not frontend.serves(["m"]))
    assert (frontend.process.stop(), indexers()) == (0, 0)


def test_a_password(cluster):
    etcd = Etcd(cluster)
    for command in ("user add root:word", "user grant-role root root", "auth enable"):
        assert etcd.control(*command.split())
    cluster.env |= {"ETCD_ENDPOINTS": etcd.url, "ETCD_AUTH_USERNAME": "root", "ETCD_AUTH_PASSWORD": "word"}
    serve(cluster)
    refused = cluster.frontend(flags=FLAGS, env={"ETCD_AUTH_PASSWORD": "other"}).process
    cluster.wait_until(lambda: "authentication failed" in refused.log())
    assert refused.stop() == 0


def test_client_certificates(cluster):
    files = certificates(cluster.folder)
    for name, file in zip(("CA", "CLIENT_CERT", "CLIENT_KEY"), files, strict=True):
        cluster.env[f"ETCD_AUTH_{name}"] = Path(file).read_text()
    cluster.env["ETCD_ENDPOINTS"] = Etcd(cluster, files).url
    serve(cluster)
