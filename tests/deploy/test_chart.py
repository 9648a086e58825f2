"""What the chart renders, and what it refuses."""

import re

import pytest
import yaml

from deploy.dashboards.__main__ import files
from tests.deploy.support.tools import CHART, CLAIM, Failed, helm, of_kind, render
from tests.support.documented import code_blocks


@pytest.mark.parametrize("hardware", ["cpu", "gpu"])
def test_it_passes_lint(hardware):
    file = f"--values={CHART / f'values-{hardware}.yaml'}"
    assert "0 chart(s) failed" in helm("lint", "--strict", CHART, file, values=[CLAIM])


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"router": {"image": ""}}, "router.image"),
        ({"shards": {"replica": 3}}, "'replica' not allowed"),
        ({"shards": {"device": "gpu"}}, "shards.device"),
        ({"shards": {"groups": [{"name": "a", "count": 0}]}}, "groups.0.count"),
        ({"shards": {"groups": [{"name": "a", "count": n} for n in (2, 3)]}}, 'named "a"'),
        ({"model": {"url": "s3://models/ctr"}}, "exactly one of model.url and model.volume"),
        ({"model": {"volume": None}}, "exactly one of model.url and model.volume"),
        ({"tls": {"mutual": True}}, "tls.mutual needs tls.secretName"),
        ({"model": {"root": "s3://models"}}, "model.root"),
        ({"model": {"default": "ctr"}}, "model.default needs model.root"),
        ({"model": {"root": True, "default": "shop/ctr"}}, "name of a subfolder"),
        ({"model": {"root": True, "default": ".ctr"}}, "name of a subfolder"),
        ({"shards": {"extraArgs": ["--root=/models"]}}, "set model.root: true"),
        ({"model": {"root": True}, "shards": {"extraArgs": ["--plan", "p"]}}, "one model's"),
    ],
)
def test_it_refuses_bad_values(values, message):
    with pytest.raises(Failed, match=message):
        render(CLAIM, values)


def test_the_manuals_values_take_four_gpus():
    values = yaml.safe_load(code_blocks("operations/kubernetes.md", "yaml")[0])
    documents = render(values, flags=[f"--values={CHART / 'values-gpu.yaml'}"])
    gpus = [
        each["spec"]["replicas"] * container["resources"]["limits"]["nvidia.com/gpu"]
        for each in of_kind(documents, "StatefulSet").values()
        for container in each["spec"]["template"]["spec"]["containers"]
    ]
    assert gpus == [2, 2]


def test_the_manuals_root_is_served_with_its_default():
    (block,) = (b for b in code_blocks("operations/kubernetes.md", "yaml") if "root: true" in b)
    pod = of_kind(render(yaml.safe_load(block)), "StatefulSet")["ctr-a-0"]["spec"]["template"]
    arguments = pod["spec"]["containers"][0]["args"]
    assert arguments[:3] == ["shard", "--root=s3://models/shop", "--default-model=ctr"]


def test_it_refuses_a_name_that_would_be_too_long_for_a_statefulset():
    with pytest.raises(Failed, match="at most 36"):
        render(CLAIM, release="a" * 37)


def test_a_group_has_its_own_plan_and_resources():
    own = {"sharding": "row_wise", "memory": "70 GiB", "resources": {"limits": {"memory": "9Gi"}}}
    groups = [{"name": "a", "count": 1}, {"name": "b", "count": 2} | own]
    sets = of_kind(render(CLAIM, {"shards": {"groups": groups, "device": "cuda"}}), "StatefulSet")
    a, _, b = (sets[name]["spec"]["template"]["spec"]["containers"][0] for name in sorted(sets))
    assert b["args"][2:6] == ["--index=1", "--shards=2", "--sharding=row_wise", "--memory=70GiB"]
    assert b["resources"] == {"limits": {"memory": "9Gi", "nvidia.com/gpu": 1}}
    assert a["resources"]["limits"] == {"nvidia.com/gpu": 1}


def test_an_autoscaler_owns_the_number_of_routers():
    documents = render(CLAIM, {"router": {"autoscaling": {"enabled": True}}})
    assert "replicas" not in of_kind(documents, "Deployment")["ctr-router"]["spec"]


def test_a_pod_may_finish_draining_before_it_is_killed():
    documents = render(CLAIM, {"drain": {"delaySeconds": 30, "seconds": 90}})
    pod = of_kind(documents, "StatefulSet")["ctr-a-0"]["spec"]["template"]["spec"]
    assert {"--drain-delay-seconds=30", "--drain-seconds=90"} < set(pod["containers"][0]["args"])
    assert pod["terminationGracePeriodSeconds"] == 130


def admitted(**policy):
    documents = render(CLAIM, {"networkPolicy": {"enabled": True} | policy})
    return {
        name: [(r["from"], [p["port"] for p in r["ports"]]) for r in each["spec"]["ingress"] or ()]
        for name, each in of_kind(documents, "NetworkPolicy").items()
    }


def test_network_policies_admit_only_the_named_peers():
    pods = of_kind(render(CLAIM), "Deployment")["ctr-router"]["spec"]["selector"]
    routers = [{"podSelector": pods}], ["grpc"]
    assert admitted(clients=[], directClients=True) == {"ctr-router": [], "ctr-shards": [routers]}

    clients, scrapers = ([{"podSelector": {"matchLabels": {"app": name}}}] for name in "cs")
    assert admitted(clients=clients)["ctr-shards"] == [routers]
    assert admitted(clients=clients, scrapers=scrapers, directClients=True) == {
        "ctr-router": [(clients, ["grpc", "http"]), (scrapers, ["http"])],
        "ctr-shards": [routers, (clients, ["grpc"]), (scrapers, ["http"])],
    }


def rules(replicas):
    documents = render(
        CLAIM, {"prometheusRule": {"enabled": True}, "shards": {"replicas": replicas}}
    )
    groups = of_kind(documents, "PrometheusRule")["ctr"]["spec"]["groups"]
    return {r.get("alert") or r["record"]: r["expr"] for group in groups for r in group["rules"]}


def test_rules_see_only_their_own_release():
    selectors = re.findall(r"shardbag_[\w:]+(.{0,31})", " ".join(rules(2).values()))
    assert set(selectors) == {'{namespace="serving", job="ctr"'}


def test_one_replica_by_choice_raises_no_alert():
    assert rules(2).keys() - rules(1).keys() == {"ShardbagOneReplica"}


def test_the_charts_dashboards_are_up_to_date():
    documents = render(CLAIM, {"dashboards": {"enabled": True}})
    shipped = of_kind(documents, "ConfigMap")["ctr-dashboards"]["data"]
    assert shipped == files(), "run python -m deploy.dashboards"
