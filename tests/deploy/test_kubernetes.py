"""The manifest's probes, asked of a real router."""

import yaml

from tests.deploy.test_compose import DEPLOY
from tests.router.test_faults import scripted
from tgi_launcher.command_line import parse_command_line

DEPLOYMENT, SERVICE, BUDGET = yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text())
POD = DEPLOYMENT["spec"]["template"]
(CONTAINER,) = POD["spec"]["containers"]
PROBES = [CONTAINER[f"{kind}Probe"]["httpGet"] for kind in ("startup", "readiness", "liveness")]


def test_ports_labels_and_the_grace_period_fit_the_launcher():
    flags = parse_command_line([], {each["name"]: each["value"] for each in CONTAINER["env"]}).read()
    ports = {each["name"]: each["containerPort"] for each in CONTAINER["ports"]}
    assert {ports[probe["port"]] for probe in PROBES} == {ports[SERVICE["spec"]["ports"][0]["targetPort"]], flags.port}
    assert SERVICE["spec"]["selector"] == BUDGET["spec"]["selector"]["matchLabels"] == POD["metadata"]["labels"]
    pause = int(CONTAINER["lifecycle"]["preStop"]["exec"]["command"][-1])
    assert POD["spec"]["terminationGracePeriodSeconds"] > pause + flags.graceful_termination_timeout


def test_a_pod_without_its_ranks_is_unready_but_alive():
    with scripted() as router:
        assert [router.http.get(probe["path"]).status_code for probe in PROBES] == [200, 200, 200]
        router.shard.close()
        assert [router.http.get(probe["path"]).status_code for probe in PROBES] == [503, 503, 200]
