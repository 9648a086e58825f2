"""What the chart renders, and what it refuses."""

import re

import pytest
import yaml
from typer.main import get_command

from deploy.dashboards.__main__ import files
from shardbag.cli.app import app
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
        ({"shards": {"groups": [{"name": "a", "count": 3, "processes": 2}]}}, "multiple of its 2"),
        ({"shards": {"groups": [{"name": "a", "count": 2, "processes": 0}]}}, "0.processes"),
        ({"shards": {"extraArgs": ["--processes=2"]}}, "set processes in shards.groups"),
        ({"shards": {"gpuResource": "nvidia.com/mig-1g.10gb"}}, "needs shards.device: cuda"),
        ({"shards": {"device": "cuda", "gpuResource": "mig-1g.10gb"}}, "shards.gpuResource"),
        ({"shards": {"gpuMemory": "60GiB"}}, "shards.gpuMemory needs shards.device: cuda"),
        ({"shards": {"device": "cuda", "gpuMemory": "80%"}}, "shards.gpuMemory"),
        ({"shards": {"runtimeClassName": "Nvidia"}}, "shards.runtimeClassName"),
        ({"model": {"url": "s3://models/ctr"}}, "exactly one of model.url and model.volume"),
        ({"model": {"volume": None}}, "exactly one of model.url and model.volume"),
        ({"tls": {"mutual": True}}, "tls.mutual needs tls.secretName"),
        ({"model": {"root": "s3://models"}}, "model.root"),
        ({"model": {"default": "ctr"}}, "model.default needs model.root"),
        ({"model": {"root": True, "default": "shop/ctr"}}, "name of a subfolder"),
        ({"model": {"root": True, "default": ".ctr"}}, "name of a subfolder"),
        ({"shards": {"extraArgs": ["--root=/models"]}}, "set model.root: true"),
        ({"model": {"root": True}, "shards": {"extraArgs": ["--plan", "p"]}}, "one model's"),
        ({"model": {"volume": None, "url": "ftp://models/ctr"}}, "model.url"),
        ({"model": {"cache": {"size": "9Gi"}}}, "set model.cache.forVolume"),
        ({"model": {"cache": {"size": "9 GiB", "forVolume": True}}}, "model.cache.size"),
        ({"model": {"cache": {"size": "9Gi", "forVolume": True, "medium": "Memory"}}}, "in memory"),
        ({"prometheusRule": {"runbookUrl": "wiki/runbook"}}, "prometheusRule.runbookUrl"),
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


def test_the_manuals_pods_of_several_processes_take_one_gpu_each():
    (block,) = (b for b in code_blocks("operations/kubernetes.md", "yaml") if "processes:" in b)
    documents = render(CLAIM, yaml.safe_load(block), {"shards": {"device": "cuda"}})
    sets = of_kind(documents, "StatefulSet")
    assert list(sets) == list(of_kind(documents, "PodDisruptionBudget"))[1:]
    for (name, each), first in zip(sets.items(), (0, 4), strict=True):
        (shard,) = each["spec"]["template"]["spec"]["containers"]
        assert name == f"ctr-a-{first}"
        assert {f"--index={first}", "--shards=8", "--processes=4"} < set(shard["args"])
        assert shard["resources"]["limits"] == {"nvidia.com/gpu": 1}


def test_one_process_is_the_default():
    groups = [{"name": "a", "count": 2, "processes": 1}]
    assert render(CLAIM, {"shards": {"groups": groups}}) == render(CLAIM)


def test_routers_are_given_only_ports_that_a_pod_has_and_may_reach_them():
    groups = [{"name": name, "count": 6, "processes": n} for n, name in enumerate("abc", 1)]
    policy = {"enabled": True, "directClients": True, "scrapers": [{"podSelector": {}}]}
    documents = render(CLAIM, {"shards": {"groups": groups}, "networkPolicy": policy})
    router = of_kind(documents, "Deployment")["ctr-router"]["spec"]["template"]["spec"]
    flags = [word for word in router["containers"][0]["args"] if word.startswith("--shard=")]
    names = [":50051", "-b:50052", "-c:50052", "-c:50053"]
    assert flags == [f"--shard=ctr-shards{name}" for name in names]
    assert (
        of_kind(documents, "Service")["ctr-shards-b"]["spec"]["selector"]["shardbag/group"] == "b"
    )
    ingress = of_kind(documents, "NetworkPolicy")["ctr-shards"]["spec"]["ingress"]
    grpc, http = ["grpc", "grpc-1", "grpc-2"], ["http", "http-0", "http-1", "http-2"]
    assert [[port["port"] for port in rule["ports"]] for rule in ingress] == [grpc, grpc, http]


def test_a_mig_slice_takes_the_place_of_a_whole_gpu():
    shards = {"device": "cuda", "gpuResource": "nvidia.com/mig-3g.20gb"}
    shard, _ = shard_pod(CLAIM, {"shards": shards})
    assert shard["resources"]["limits"] == {"nvidia.com/mig-3g.20gb": 1}


@pytest.mark.parametrize(("size", "count"), [("1.5 GiB", 3 * 2**29), ("60Gi", 60 * 2**30)])
def test_the_bound_on_gpu_memory_reaches_the_shards_flag(size, count):
    shard, _ = shard_pod(CLAIM, {"shards": {"device": "cuda", "gpuMemory": size}})
    name, *arguments = shard["args"]
    assert (
        get_command(app).commands[name].make_context(name, arguments).params["gpu_memory"] == count
    )


def test_only_shards_get_the_runtime_class():
    documents = render(CLAIM, {"shards": {"runtimeClassName": "nvidia"}})
    workloads = of_kind(documents, "StatefulSet") | of_kind(documents, "Deployment")
    pods = [each["spec"]["template"]["spec"] for each in workloads.values()]
    assert [pod.get("runtimeClassName") for pod in pods] == ["nvidia", "nvidia", None]


def test_an_autoscaler_owns_the_number_of_routers():
    documents = render(CLAIM, {"router": {"autoscaling": {"enabled": True}}})
    assert "replicas" not in of_kind(documents, "Deployment")["ctr-router"]["spec"]


def test_a_pod_may_finish_draining_before_it_is_killed():
    documents = render(CLAIM, {"drain": {"delaySeconds": 30, "seconds": 90}})
    pod = of_kind(documents, "StatefulSet")["ctr-a-0"]["spec"]["template"]["spec"]
    assert {"--drain-delay-seconds=30", "--drain-seconds=90"} < set(pod["containers"][0]["args"])
    assert pod["terminationGracePeriodSeconds"] == 130


def shard_pod(*values):
    pod = of_kind(render(*values), "StatefulSet")["ctr-a-0"]["spec"]["template"]["spec"]
    return pod["containers"][0], {volume.pop("name"): volume for volume in pod["volumes"]}


@pytest.mark.parametrize("url", ["s3://models/ctr", "gs://models/ctr", "az://models/ctr"])
def test_a_bucket_gets_a_cache_of_the_requested_size(url):
    cache = {"size": "200Gi", "sizeLimit": "300Gi"}
    shard, volumes = shard_pod({"model": {"url": url, "cache": cache}})
    assert shard["args"][:3] == ["shard", url, "--cache-dir=/cache"]
    requests = {"cpu": "1", "memory": "2Gi", "ephemeral-storage": "200Gi"}
    assert shard["resources"] == {"requests": requests}
    assert volumes == {"tmp": {"emptyDir": {}}, "cache": {"emptyDir": {"sizeLimit": "300Gi"}}}


def test_a_stated_request_for_storage_wins_over_the_caches_size():
    groups = [{"name": "a", "count": 1, "resources": {"requests": {"ephemeral-storage": "1Ti"}}}]
    model = {"url": "s3://models/ctr", "cache": {"size": "200Gi"}}
    shard, _ = shard_pod({"model": model, "shards": {"groups": groups}})
    assert shard["resources"] == {"requests": {"ephemeral-storage": "1Ti"}}


def test_a_cache_without_a_size_requests_nothing():
    cache = {"sizeLimit": "9Gi", "medium": "Memory"}
    shard, volumes = shard_pod({"model": {"url": "s3://models/ctr", "cache": cache}})
    assert volumes["cache"] == {"emptyDir": cache}
    assert "ephemeral-storage" not in shard["resources"]["requests"]


@pytest.mark.parametrize("has_cache", [False, True])
def test_a_volume_gets_a_cache_only_if_asked(has_cache):
    shard, volumes = shard_pod(
        CLAIM, {"model": {"cache": {"forVolume": True}}} if has_cache else {}
    )
    mounts = {mount["name"] for mount in shard["volumeMounts"]}
    assert mounts == set(volumes) == {"tmp", "models"} | ({"cache"} if has_cache else set())
    flags = [word for word in shard["args"] if word.startswith("--cache")]
    assert flags == (["--cache-dir=/cache", "--cache-volume"] if has_cache else [])


def test_an_upgrade_that_reuses_a_releases_values_lacks_the_newer_ones():
    rule = {"enabled": True, "runbookUrl": None, "certificateHours": None}
    lacking = {"appProtocol": None, "model": {"cache": None}, "prometheusRule": rule}
    lacking["shards"] = dict.fromkeys(["gpuResource", "gpuMemory", "runtimeClassName"])
    assert render(CLAIM, lacking) == render(CLAIM, {"prometheusRule": {"enabled": True}})


@pytest.mark.parametrize(
    ("values", "protocols"),
    [
        ({}, ["kubernetes.io/h2c", None]),
        ({"tls": {"secretName": "keys"}}, ["tls", "https"]),
        ({"tls": {"secretName": "keys"}, "appProtocol": {"grpc": "HTTP2"}}, ["HTTP2", "https"]),
        ({"appProtocol": {"grpc": "tcp", "http": "http"}}, ["tcp", "http"]),
    ],
)
def test_every_service_states_its_protocols(values, protocols):
    services = of_kind(render(CLAIM, values), "Service").values()
    stated = [[port.get("appProtocol") for port in each["spec"]["ports"]] for each in services]
    assert stated == [protocols] * 3


def test_a_renewed_certificate_reaches_running_pods():
    """The kubelet renews a mounted Secret, but not a subPath of it."""
    documents = render(CLAIM, {"tls": {"secretName": "keys"}})
    workloads = of_kind(documents, "StatefulSet") | of_kind(documents, "Deployment")
    assert len(workloads) == 3
    for pod in (each["spec"]["template"]["spec"] for each in workloads.values()):
        [container] = pod["containers"]
        assert {"name": "tls", "secret": {"secretName": "keys"}} in pod["volumes"]
        mounts = [mount for mount in container["volumeMounts"] if mount["name"] == "tls"]
        assert mounts == [{"name": "tls", "mountPath": "/secrets/tls", "readOnly": True}]
        assert "--tls-cert=/secrets/tls/tls.crt" in container["args"]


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


def alerts(**values):
    documents = render(CLAIM, {"prometheusRule": {"enabled": True} | values})
    groups = of_kind(documents, "PrometheusRule")["ctr"]["spec"]["groups"]
    return {rule["alert"]: rule for group in groups for rule in group["rules"] if "alert" in rule}


def test_alerts_link_to_a_published_runbook():
    url, plain = "https://docs.example.test/runbook", alerts()
    assert not any("runbook_url" in rule["annotations"] for rule in plain.values())
    for rule in plain.values():
        anchor = rule["annotations"]["runbook"].partition("#")[2]
        rule["annotations"]["runbook_url"] = f"{url}#{anchor}"
    assert alerts(runbookUrl=url) == plain


def test_short_lived_certificates_can_be_warned_of_later():
    assert alerts(certificateHours=4)["ShardbagCertificateExpiring"]["expr"].endswith(
        "< 4 * 3600\n"
    )


def test_the_charts_dashboards_are_up_to_date():
    documents = render(CLAIM, {"dashboards": {"enabled": True}})
    shipped = of_kind(documents, "ConfigMap")["ctr-dashboards"]["data"]
    assert shipped == files(), "run python -m deploy.dashboards"
