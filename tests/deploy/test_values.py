"""What the chart makes of the values for engines and their pods."""

import json

import pytest
import yaml

from deploy.chart import TP8, command_of, pod_of, render

ROLES = ("prefill", "decode")


def test_options_go_between_args_and_extra_args_and_a_role_changes_them_one_at_a_time():
    options = {"big": 1048576, "on": True, "part": 0.9, "text": "a: b", "words": ["x", {"y": 1}]}
    engine = {"image": "e", "args": ["first"], "options": options, "extraArgs": ["last"]}
    own = "decode.engine.options.on=false,decode.engine.options.words=null"
    things = render({"engine": engine}, None, "--set", own)
    same = ["--part=0.9", "--text=a: b"]
    assert [command_of(things, role) for role in ROLES] == [
        ["first", "--big=1048576", "--on", *same, "--words", "x", '{"y":1}', "last"],
        ["first", "--big=1048576", "--no-on", *same, "last"],
    ]


def test_an_option_takes_the_place_of_its_flag_in_args_and_of_nothing_else():
    args = ["--a=1", "kept", "--b_c", "2", "3", "--d", "kept", "--e", "4", "--f", '{"g":1,"h":1}']
    options = {"a": 0, "b-c": [5], "d": False, "f": {"h": False}}
    things = render({"engine": {"image": "e", "args": args, "options": options}})
    added = ["--a=0", "--b-c", "5", "--no-d", '--f={"g":1,"h":false}']
    assert command_of(things, "decode") == ["kept", "kept", "--e", "4", *added]


def test_one_key_of_the_connectors_config_can_be_set():
    option = "decode.engine.options.kv-transfer-config.kv_load_failure_policy=fail"
    words = command_of(render({}, "ascend", "--set", option), "decode")
    (config,) = (json.loads(word.partition("=")[2]) for word in words if "kv_role" in word)
    assert (config["kv_role"], config["kv_load_failure_policy"]) == ("kv_consumer", "fail")


def test_the_example_takes_eight_cards_and_only_reads_its_models_volume():
    things = render({}, "nvidia", *TP8)
    for role in ROLES:
        pod = pod_of(things, role)["spec"]
        (engine,) = pod["containers"]
        (mount,) = (m for m in engine["volumeMounts"] if m["mountPath"] == "/models")
        (volume,) = (v for v in pod["volumes"] if v["name"] == mount["name"])
        assert mount["readOnly"]
        assert volume["persistentVolumeClaim"] == {"claimName": "models", "readOnly": True}
        assert engine["resources"]["limits"] == {"nvidia.com/gpu": 8}


@pytest.mark.parametrize("source", [None, {"hostPath": {"path": "/mnt/nvme/kv"}}])
def test_a_role_whose_pool_has_a_disk_gets_a_volume_for_it(source):
    own = {"config": {"pool": {"host_bytes": "1GiB", "disk_bytes": "1TiB"}}}
    own["pod"] = {"volumes": [{"name": "kvxferd-pool", **source}] if source else []}
    things = render({"prefill": own})
    config = yaml.safe_load(things["ConfigMap", "kv-prefill"]["data"]["kvxferd.yaml"])
    assert config["pool"] == own["config"]["pool"] | {"disk_path": "/var/cache/kvxferd/pool"}
    pod = pod_of(things, "prefill")["spec"]
    mount = {"name": "kvxferd-pool", "mountPath": "/var/cache/kvxferd"}
    assert mount in pod["initContainers"][0]["volumeMounts"]
    (volume,) = (v for v in pod["volumes"] if v["name"] == "kvxferd-pool")
    assert volume == {"name": "kvxferd-pool", **(source or {"emptyDir": {}})}
    assert "kvxferd-pool" not in json.dumps(pod_of(things, "decode"))


def test_labels_annotations_and_budgets_are_for_all_pods_unless_a_role_has_its_own():
    def marks(text):
        return {"podLabels": {"team": text}, "podAnnotations": {"note": text}}

    own = {**marks("own"), "disruptionBudget": {"minAvailable": 3}}
    values = {**marks("all"), "disruptionBudget": {"maxUnavailable": "25%"}, "decode": own}
    things, found = render(values), []
    for role in (*ROLES, "router"):
        pod = pod_of(things, role)["metadata"]
        budget = things["PodDisruptionBudget", f"kv-{role}"]["spec"]
        assert budget["selector"] == things["Deployment", f"kv-{role}"]["spec"]["selector"]
        limits = budget.get("minAvailable"), budget.get("maxUnavailable")
        found.append((pod["labels"]["team"], pod["annotations"]["note"], *limits))
    common = "all", "all", None, "25%"
    assert found == [common, ("own", "own", 3, None), common]


def test_the_router_has_the_engines_image_and_pull_secrets_but_not_their_nodes():
    shared = {"imagePullSecrets": [{"name": "registry"}], "nodeSelector": {"cards": "8"}}
    pod = pod_of(render({"pod": shared}), "router")["spec"]
    assert pod["containers"][0]["image"] == "engine:1"
    assert pod["imagePullSecrets"] == shared["imagePullSecrets"]
    assert "nodeSelector" not in pod
    fitting = {"tolerations": [{"key": "cards"}], "nodeSelector": {"kubernetes.io/arch": "arm64"}}
    pod = pod_of(render({"pod": fitting}), "router")["spec"]
    assert {key: pod[key] for key in fitting} == fitting


def test_the_router_and_the_budgets_can_be_left_out():
    values = {"router": {"enabled": False}, "disruptionBudget": {"enabled": False}}
    things = render(values)
    assert {name for _, name in things} == {"kv", "kv-auth", "kv-prefill", "kv-decode"}
    assert "PodDisruptionBudget" not in {kind for kind, _ in things}
