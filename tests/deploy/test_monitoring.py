"""The metrics page, the alerts and the dashboard, with promtool and a real Prometheus."""

import contextlib
import http.client
import json
import math
import re
import urllib.parse
from pathlib import Path

import pytest
import yaml
from support.kv import SOURCE, TARGET, TOKENS
from support.staged import HALF, Numpy
from support.waiting import fail, succeed

from deploy.programs import CHART, ROOT, own_loopback, patiently, run, server
from kvxferd import Rank

ALERTS_PATH = CHART / "monitoring/alerts.yaml"
ALERTS = {r["alert"]: r for r in yaml.safe_load(ALERTS_PATH.read_text())["groups"][0]["rules"]}
DASHBOARD = json.loads((CHART / "monitoring/dashboard.json").read_text())
HERE = Path(__file__).parent
POOL = {"host_bytes": "1MiB"}


class Load:
    """Traffic of every kind on one daemon."""

    def __init__(self, cluster):
        self.daemon = daemon = cluster.daemon(transport="tcp", pool=POOL)
        options = {"shape": HALF, "rank": Rank(dp_size=2)}
        self._prefill = cluster.worker(daemon, Numpy(), **options)
        self._decode = cluster.worker(daemon, name="decode", **options)
        self._rounds = 0

    def run(self):
        prefill, decode, name = self._prefill, self._decode, f"r{self._rounds}"
        self._rounds += 1
        into = decode.fetch(name, prefill)
        out = prefill.send(name, blocks=SOURCE, tokens=TOKENS, slot=0)
        with prefill.step([(0, 0, TOKENS)]) as step:
            for layer in prefill.layers:
                step.layer_written(layer)
                into.wait_layer(layer)
        succeed(into, out, prefill.keep(name))
        assert decode.hits(name)
        succeed(decode.recall(name, TARGET))
        fail("mismatch", prefill.offer(name, tag="a"), decode.fetch(name, prefill, tag="b"))


def test_the_page_is_the_checked_in_one_and_promtool_finds_no_fault(cluster):
    """A line of metrics.txt is public: add new ones, and never change or remove one."""
    (load := Load(cluster)).run()
    page = load.daemon.get("/metrics")[1]
    checked = run("promtool", "check", "metrics", input=page)
    assert checked.stdout + checked.stderr == ""
    lines = (line for line in page.splitlines() if not re.search("HELP|_process_", line))
    names = [line if line.startswith("#") else line.rpartition(" ")[0] for line in lines]
    assert names == (HERE / "metrics.txt").read_text().splitlines()


def test_each_alert_fires_and_stays_quiet_as_its_cases_say(tmp_path):
    cases = yaml.safe_load((HERE / "alert_cases.yaml").read_text())
    assert cases.keys() == ALERTS.keys()
    tests = [
        {
            "name": f"{name} {outcome}",
            "interval": "1m",
            "input_series": [{"series": key, "values": values} for key, values in series.items()],
            "promql_expr_test": [
                {
                    "expr": f'count(ALERTS{{alertname="{name}", alertstate="firing"}})',
                    "eval_time": "60m",
                    "exp_samples": [{"labels": "{}", "value": 1}] * (outcome == "fires"),
                }
            ],
        }
        for name, case in cases.items()
        for outcome, series in (("fires", case["fires"]), ("quiet", case["quiet"]))
    ]
    (tmp_path / "tests.yaml").write_text(
        json.dumps({"rule_files": [str(ALERTS_PATH)], "tests": tests})
    )
    assert "SUCCESS" in run("promtool", "test", "rules", tmp_path / "tests.yaml").stdout


def test_the_runbook_has_an_entry_for_each_alert():
    assert re.findall(r"^## (\w+)$", (ROOT / "docs/runbook.md").read_text(), re.M) == list(ALERTS)


@pytest.fixture
def prometheus(cluster, tmp_path):
    """Calls the API of one that scrapes a daemon, after each further round of load."""
    load, address = Load(cluster), f"{own_loopback()}:19090"
    targets = [{"targets": [load.daemon.metrics_address]}]
    config = {
        "global": {"scrape_interval": "500ms", "evaluation_interval": "1s"},
        "rule_files": [str(ALERTS_PATH)],
        "scrape_configs": [{"job_name": "kvxferd", "static_configs": targets}],
    }
    (tmp_path / "config.yaml").write_text(json.dumps(config))

    def call(route, **parameters):
        running()
        load.run()
        with contextlib.closing(http.client.HTTPConnection(address, timeout=60)) as connection:
            connection.request("GET", f"/api/v1/{route}?{urllib.parse.urlencode(parameters)}")
            response = connection.getresponse()
            if response.status == 503:
                raise ConnectionError("it is starting")
            answer = json.load(response)
        assert answer["status"] == "success", answer
        return answer["data"]

    flags = "--config.file=config.yaml", "--storage.tsdb.path=data"
    with server(tmp_path, "prometheus", *flags, f"--web.listen-address={address}") as running:
        yield call


def test_every_query_finds_numbers_in_a_loaded_daemons_metrics(prometheus):
    def numbers(query):
        found = prometheus("query", query=query)["result"]
        return any(math.isfinite(float(series["value"][1])) for series in found)

    shown = [
        target["expr"].replace("$instance", ".+").replace("$__rate_interval", "1m")
        for panel in DASHBOARD["panels"]
        for target in panel.get("targets", ())
    ]
    (variable,) = (v for v in DASHBOARD["templating"]["list"] if v["type"] == "query")
    metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
    # Without its threshold, so that it has a value while all is well.
    watched = [re.fullmatch(r"(.*) (?:>|==) [\d.]+", a["expr"])[1] for a in ALERTS.values()]
    watched.remove("kvxferd_helper_up")  # it has series only with Mooncake
    assert "# TYPE kvxferd_helper_up gauge" in (HERE / "metrics.txt").read_text()
    for query in (f'{metric}{{{label}!=""}}', *shown, *watched):
        patiently(lambda query=query: numbers(query), query)

    def rules():
        return {rule["name"]: rule for rule in prometheus("rules")["groups"][0]["rules"]}

    patiently(lambda: rules()["KvxferdPeersDisagree"]["state"] == "firing", "the load's alert")
    assert {name: rule["health"] for name, rule in rules().items()} == dict.fromkeys(ALERTS, "ok")
