"""Renders the Helm chart."""

import json
import re

import yaml

from deploy.programs import CHART, run

NEEDED = {"engine": {"image": "engine:1"}, "model": "org/name"}
TP8 = ("--values", CHART / "values-tp8.yaml")


def helm(*arguments, values=None, check=True):
    given = json.dumps({**NEEDED, **(values or {})})
    return run("helm", *arguments, "--values", "-", input=given, check=check)


def render(values=None, vendor=None, *arguments, chart=CHART):
    """The objects of a release named "kv", by kind and name."""
    files = ["--values", chart / f"values-{vendor}.yaml"] if vendor else []
    text = helm("template", "kv", chart, *files, *arguments, values=values).stdout
    things = yaml.safe_load_all(text)
    return {(thing["kind"], thing["metadata"]["name"]): thing for thing in things if thing}


def pod_of(things, role):
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        **things["Deployment", f"kv-{role}"]["spec"]["template"],
    }


def command_of(things, role):
    """The words that the kubelet would run in the role's main container."""
    (container,) = pod_of(things, role)["spec"]["containers"]
    variables = {entry["name"]: entry["value"] for entry in container["env"]}
    words = container.get("command", []) + container["args"]
    return [re.sub(r"\$\((\w+)\)", lambda name: variables[name[1]], word) for word in words]
