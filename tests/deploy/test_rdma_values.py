"""The chart's values for the direct path."""

import pytest

from deploy.chart import TP8, helm, pod_of, render
from deploy.programs import CHART
from kvxferd._daemon.config.file import load_config


def with_rdma(vendor):
    return "--values", CHART / f"values-rdma-{vendor}.yaml"


@pytest.mark.parametrize(
    ("vendor", "more", "library", "limits"),
    [
        ("nvidia", TP8, "nixl", {"nvidia.com/gpu": 8, "rdma/rdma_shared_device_a": 1}),
        ("ascend", (), "mooncake", {"huawei.com/Ascend910": 1}),
    ],
)
def test_only_the_engine_gets_the_devices_and_locked_memory(
    api, tmp_path, vendor, more, library, limits
):
    things = render({}, vendor, *more, *with_rdma(vendor))
    for role in ("prefill", "decode"):
        (tmp_path / role).write_text(things["ConfigMap", f"kv-{role}"]["data"]["kvxferd.yaml"])
        assert load_config(tmp_path / role).direct.library == library
        pod = pod_of(things, role)
        (engine,), (sidecar,) = pod["spec"]["containers"], pod["spec"]["initContainers"]
        assert engine["resources"]["limits"] == limits
        assert engine["securityContext"]["capabilities"] == {"add": ["IPC_LOCK"], "drop": ["ALL"]}
        assert sidecar["securityContext"]["runAsNonRoot"]
        pod["metadata"]["name"] = f"{vendor}-{role}"
        status, text = api.create(pod, "default")
        assert status == 201, text
    assert "ports" not in things["NetworkPolicy", "kv"]["spec"]["ingress"][0]


@pytest.mark.parametrize(
    ("values", "said"),
    [
        ({"networkPolicy": {"allPortsBetweenPods": False}}, "allPortsBetweenPods"),
        ({"auth": {"tls": True, "existingSecret": "s"}}, "does not encrypt"),
    ],
)
def test_values_that_would_keep_the_direct_path_from_working_are_refused(values, said):
    result = helm("template", "kv", CHART, *with_rdma("nvidia"), values=values, check=False)
    assert result.returncode != 0
    assert said in result.stderr
