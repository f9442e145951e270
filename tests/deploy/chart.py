"""Renders the Helm chart."""

import json

import yaml

from deploy.programs import CHART, run

NEEDED = {"engine": {"image": "engine:1"}, "model": "org/name"}


def helm(*arguments, values=None, check=True):
    given = json.dumps({**NEEDED, **(values or {})})
    return run("helm", *arguments, "--values", "-", input=given, check=check)


def render(values=None, vendor=None):
    """The objects of a release named "kv", by kind and name."""
    files = ["--values", CHART / f"values-{vendor}.yaml"] if vendor else []
    things = yaml.safe_load_all(helm("template", "kv", CHART, *files, values=values).stdout)
    return {(thing["kind"], thing["metadata"]["name"]): thing for thing in things if thing}


def pod_of(things, role):
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        **things["Deployment", f"kv-{role}"]["spec"]["template"],
    }
