"""The chart on a real API server, scheduler and controller manager."""

from contextlib import closing

import pytest

from tests.deploy.support.control_plane import control_plane
from tests.deploy.support.release import Release, eventually, is_ready
from tests.deploy.support.tools import Failed

NEW_IMAGES = {
    "router": {"image": "example.test/router:2"},
    "shards": {"image": "example.test/shard:2"},
}


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("plane")) as plane:
        yield plane


@pytest.fixture
def release(plane):
    with closing(Release(*plane)) as release:
        yield release


@pytest.fixture
def installed(release):
    release.add_node()
    release.add_node()
    release.upgrade()
    release.settle()
    return release


def groups(**counts):
    return {"shards": {"groups": [{"name": name, "count": n} for name, n in counts.items()]}}


def uids(pods):
    return {name: pod["metadata"]["uid"] for name, pod in pods.items()}


def why_unscheduled(release, name):
    def message():
        release.step()
        conditions = release.list("pods").get(name, {}).get("status", {}).get("conditions", ())
        return next((c["message"] for c in conditions if c.get("reason") == "Unschedulable"), None)

    return eventually(message, f"the scheduler gives up on {name}")


def test_the_namespace_of_these_tests_admits_only_restricted_pods(release):
    pod = {"metadata": {"name": "plain"}, "spec": {"containers": [{"name": "c", "image": "i"}]}}
    response = release.api.post(release.path("pods"), json=pod)
    assert response.status_code == 403
    assert 'violates PodSecurity "restricted' in response.json()["message"]


def test_shards_land_on_gpu_nodes_with_the_replicas_of_a_slot_apart(release):
    plain, first = release.add_node(), release.add_node(gpus=8)
    release.upgrade(hardware="gpu")
    for name in ("ctr-a-0-1", "ctr-a-1-1"):
        assert "didn't match pod anti-affinity rules" in why_unscheduled(release, name)

    second = release.add_node(gpus=2)
    release.settle()
    nodes = {name: pod["spec"]["nodeName"] for name, pod in release.pods("shard").items()}
    assert nodes == {
        "ctr-a-0-0": first,
        "ctr-a-0-1": second,
        "ctr-a-1-0": first,
        "ctr-a-1-1": second,
    }
    assert [pod["spec"]["nodeName"] for pod in release.pods("router").values()] == [plain] * 2

    release.upgrade(groups(a=2, b=1), hardware="gpu")
    assert "Insufficient nvidia.com/gpu" in why_unscheduled(release, "ctr-b-0-1")


def test_several_processes_share_one_mig_slice_and_their_number_stays(release):
    def values(processes):
        groups = [{"name": "a", "count": 4, "processes": processes}]
        shards = {"groups": groups, "replicas": 1, "gpuResource": "nvidia.com/mig-3g.20gb"}
        return {"shards": shards, "networkPolicy": {"enabled": True}}

    release.add_node()
    release.add_node(gpus=8)
    sliced = release.add_node(gpus=2, gpu_resource="nvidia.com/mig-3g.20gb")
    release.upgrade(values(2), hardware="gpu")
    release.settle()
    nodes = {name: pod["spec"]["nodeName"] for name, pod in release.pods("shard").items()}
    assert nodes == {"ctr-a-0-0": sliced, "ctr-a-2-0": sliced}

    release.upgrade(values(2), hardware="gpu")
    with pytest.raises(Failed, match="processes: 2, and changing that to 1 in place"):
        release.upgrade(values(1), hardware="gpu")


def test_shards_land_where_their_cache_fits(release):
    model = {"cache": {"size": "200Gi", "forVolume": True}}
    release.add_node(disk="100Gi")
    release.upgrade({"model": model, "shards": {"replicas": 1}})
    assert "Insufficient ephemeral-storage" in why_unscheduled(release, "ctr-a-0-0")

    large = release.add_node(disk="1Ti")
    release.settle()
    assert [pod["spec"]["nodeName"] for pod in release.pods("shard").values()] == [large] * 2


def test_an_upgrade_never_leaves_a_slot_or_the_routers_uncovered(installed):
    def check(pods):
        ready = [name for name, pod in pods.items() if is_ready(pod)]
        for owner, fewest in (("ctr-a-0-", 1), ("ctr-a-1-", 1), ("ctr-router-", 2)):
            assert sum(name.startswith(owner) for name in ready) >= fewest, ready

    installed.upgrade(NEW_IMAGES)
    installed.settle(check)
    images = [pod["spec"]["containers"][0]["image"] for pod in installed.list("pods").values()]
    assert sorted(images) == ["example.test/router:2"] * 2 + ["example.test/shard:2"] * 4


def test_an_upgrade_spares_the_last_ready_replica(installed):
    def slot():
        return installed.list("statefulsets")["ctr-a-0"]

    installed.set_ready("ctr-a-0-0", False)
    eventually(lambda: slot()["status"]["readyReplicas"] == 1, "the controller sees the failure")
    installed.upgrade(NEW_IMAGES)
    generation = slot()["metadata"]["generation"]
    eventually(lambda: slot()["status"]["observedGeneration"] == generation, "it has acted")
    assert is_ready(installed.list("pods")["ctr-a-0-1"])


def test_evictions_take_one_replica_of_each_slot_and_no_more(installed):
    def allowed():
        budgets = installed.list("poddisruptionbudgets")
        return {name: each["status"]["disruptionsAllowed"] for name, each in budgets.items()}

    eventually(lambda: allowed() == {"ctr-a-0": 1, "ctr-a-1": 1, "ctr-router": 1}, "all may lose 1")
    for first, second in (
        ["ctr-a-0-0", "ctr-a-0-1"],
        ["ctr-a-1-1", "ctr-a-1-0"],
        installed.pods("router"),
    ):
        assert installed.evict(first).status_code == 201
        assert installed.evict(second).status_code == 429


def test_resharding_is_two_upgrades_that_restart_nothing(installed):
    routers, old = uids(installed.pods("router")), uids(installed.pods("shard"))
    with pytest.raises(Failed, match="add a group with another name"):
        installed.upgrade(groups(a=3))

    installed.upgrade(groups(a=2, b=3))
    installed.settle()
    both = uids(installed.pods("shard"))
    new = {name: both[name] for name in (f"ctr-b-{s}-{r}" for s in range(3) for r in range(2))}
    assert both == old | new

    installed.upgrade(groups(b=3))
    installed.settle()
    assert uids(installed.pods("shard")) == new
    assert uids(installed.pods("router")) == routers


def test_the_optional_parts_are_admitted(release):
    release.add_node()
    release.upgrade(
        {
            "model": {"volume": None, "url": "s3://models/ctr", "credentialsSecret": "bucket"},
            "shards": {"spread": "preferred", "podAnnotations": {"note": "a: b"}},
            "router": {"autoscaling": {"enabled": True}},
            "tls": {"secretName": "tls", "mutual": True},
            "token": {"secretName": "token"},
            "networkPolicy": {"enabled": True, "scrapers": [{"namespaceSelector": {}}]},
            "dashboards": {"enabled": True},
        }
    )
    release.settle()
    assert len(release.pods("shard")) == 4
    assert set(release.list("networkpolicies")) == {"ctr-router", "ctr-shards"}
    target = release.list("horizontalpodautoscalers")["ctr-router"]["spec"]["scaleTargetRef"]
    assert [target["name"]] == list(release.list("deployments"))
    dashboards = release.list("configmaps")["ctr-dashboards"]["data"]
    assert set(dashboards) == {"shardbag-service.json", "shardbag-shards.json"}


@pytest.mark.parametrize("is_root", [False, True])
def test_a_running_release_neither_becomes_a_root_nor_stops_being_one(release, is_root):
    for _ in range(2):
        release.upgrade({"model": {"root": is_root}})
    with pytest.raises(Failed, match="install another release"):
        release.upgrade({"model": {"root": not is_root}})
