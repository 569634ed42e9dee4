"""The job's lease in a real etcd. test_elections.py has a whole job."""

import os
import signal
import time
from itertools import count

import msgspec
import pytest
from msgspec import structs

from samestep._agent.cluster.etcd import EtcdRefused
from samestep._agent.cluster.etcd_leases import EtcdLeases
from samestep._coordinator.core.election import STALE_S, Candidacy
from samestep._protocol.cluster import Endpoint, JobRecord, Leader, Lease
from samestep._protocol.recent_counts import RecentCounts
from tests.clusters.etcd import PASSWORD, Etcd, encode, once_it_answers
from tests.harness import SCRIPTS, samestep, wait_until

FIRST = Leader("job", 0, Endpoint(("a",), 1), "run")
SECOND = Leader("job", 1, Endpoint(("b",), 1), "run")
RECORD = JobRecord((("a", "a"), ("b", "b")), "a", 7)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    with Etcd(tmp_path_factory.mktemp("etcd")) as etcd:
        yield etcd


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    with Etcd(tmp_path_factory.mktemp("etcd"), has_tls=True, has_users=True) as etcd:
        yield etcd


@pytest.fixture(params=["plain", "secured"])
def etcd(request):
    return request.getfixturevalue(request.param)


def renew(leases, beat, **changes):
    lease = Lease(FIRST, beat, job_record=structs.replace(RECORD, **changes))
    return once_it_answers(lambda: leases.renew(lease))


def test_renewals_add_no_history_and_discard_none(etcd):
    other_key = {"key": encode("/samestep/another user's")}
    old = etcd.client().call("kv/put", {**other_key, "value": encode("old")})["header"]["revision"]
    etcd.client().call("kv/put", {**other_key, "value": encode("new")})
    leases = EtcdLeases(etcd.client(), "growth")
    assert leases.claim(Lease(FIRST)) and renew(leases, 1, recent=RecentCounts(move_ages_s=(0.0,)))
    revision = etcd.revision()
    for beat in range(2, 100):
        assert renew(leases, beat, step=beat, recent=RecentCounts(move_ages_s=(beat / 2,)))
    assert etcd.revision() == revision

    assert renew(leases, 100, placement=(("a", "a"), ("c", "c")))
    assert etcd.revision() == revision + 1
    assert EtcdLeases(etcd.client(), "growth").read().job_record.placement[1] == ("c", "c")
    assert etcd.client().call("kv/range", {**other_key, "revision": old})["kvs"][0]["value"] == encode("old")


def test_a_lease_is_claimed_only_once_its_renewals_have_stopped(etcd):
    holder, rival, late = (EtcdLeases(etcd.client(), "election") for _ in range(3))
    assert holder.claim(Lease(FIRST))
    candidacy = Candidacy()
    beats = count(1)

    def may_claim():
        return candidacy.may_claim(once_it_answers(rival.read), time.monotonic(), True, False)

    until = time.monotonic() + 1.5 * STALE_S
    while time.monotonic() < until or not candidacy.saw_renewal:
        renewed_at = time.monotonic()
        assert renew(holder, next(beats))
        assert not may_claim() or time.monotonic() - renewed_at > STALE_S
        time.sleep(0.2)
    wait_until(may_claim, "the lease to go stale", every_s=0.2)
    assert time.monotonic() - renewed_at > STALE_S
    assert late.read().beat == late.read().beat, "a node that comes now takes the job for alive"

    assert rival.claim(Lease(SECOND)).job_record == RECORD
    assert late.claim(Lease(SECOND)) is None and not renew(holder, next(beats))


def test_the_lease_of_an_earlier_release_is_read(plain):
    lease = Lease(structs.replace(FIRST, job="old"), 41, job_record=RECORD)
    stored = msgspec.json.encode(lease).decode()
    plain.client().call("kv/put", {"key": encode("/samestep/old/lease"), "value": encode(stored)})
    assert EtcdLeases(plain.client(), "old").read() == lease


def test_the_lease_outlives_a_frozen_member_a_dead_one_and_its_tokens(tmp_path):
    with Etcd(tmp_path, members=3, has_users=True) as etcd:
        leases = EtcdLeases(etcd.client(timeout_s=2), "members")
        assert renew(leases, 1)
        etcd.processes[0].send_signal(signal.SIGSTOP)
        assert renew(leases, 2, attempt=1)
        etcd.processes[0].send_signal(signal.SIGCONT)
        etcd.kill(1)
        assert renew(leases, 3, attempt=2)
        # A change of password voids the user's tokens.
        change = {"name": "trainer", "password": PASSWORD}
        once_it_answers(lambda: etcd.client(user="root").call("auth/user/changepw", change))
        assert renew(leases, 4, attempt=3)
        assert once_it_answers(EtcdLeases(etcd.client(), "members").read).job_record.attempt == 3


@pytest.mark.parametrize(
    ("changes", "cure"),
    [
        ({"password": "wrong"}, "check user in --rdzv-conf, and SAMESTEP_ETCD_PASSWORD"),
        ({"user": None}, "give user=NAME"),
        ({"etcd_prefix": "/elsewhere"}, "the keys under etcd_prefix"),
        ({"cacert": None}, "check cacert"),
    ],
)
def test_a_refusal_names_its_cure(secured, changes, cure):
    with pytest.raises(EtcdRefused, match=cure):
        EtcdLeases(secured.client(**changes), "refused").read()


def test_a_wrong_setting_gets_one_line_at_once(secured, tmp_path):
    url = f"https://{secured.endpoints}"
    for endpoint, conf, password, status, text in [
        (url, secured.conf, "not the one", 1, "authentication failed"),
        (url, secured.conf, "", 2, "set SAMESTEP_ETCD_PASSWORD"),
        (url, "user=a,password=secret", "", 2, "put etcd's password in"),
        (url, "cacert=nowhere.pem", "", 2, "can't read nowhere.pem"),
        (url, f"cert={secured.folder}/client.crt", "", 2, "give cert and key"),
        (f"{url},http://{secured.endpoints}", "", "", 2, "several protocols"),
        (secured.endpoints, "protocol=tls", "", 2, "give http or https"),
    ]:
        flags = ["--nnodes=2", "--rdzv-backend=etcd", "--rdzv-id=job", "--rdzv-endpoint", endpoint, "--rdzv-conf", conf]
        variables = os.environ | {"SAMESTEP_TOKEN": "token", "SAMESTEP_ETCD_PASSWORD": password}
        done = samestep("run", *flags, SCRIPTS / "count.py", env=variables, cwd=tmp_path)
        assert (done.returncode, done.stderr.count("\n")) == (status, 1) and text in done.stderr, done.stderr
        assert "secret" not in done.stderr and "not the one" not in done.stderr
