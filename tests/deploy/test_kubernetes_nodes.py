"""The LeaderWorkerSet."""

import os
from pathlib import Path

import jsonschema
import pytest
import yaml

from tests.deploy.test_compose import DEPLOY
from tgi_launcher.command_line import parse_command_line
from tgi_launcher.resolve import resolve_options

SET, SERVICE, POLICY = yaml.safe_load_all((DEPLOY / "kubernetes-nodes.yaml").read_text())
GROUP = SET["spec"]["leaderWorkerTemplate"]
HEAD, WORKER = GROUP["leaderTemplate"], GROUP["workerTemplate"]
FROM_THE_CONTROLLER = {
    "$(LWS_GROUP_SIZE)": str(GROUP["size"]),
    "$(LWS_WORKER_INDEX)": "1",
    "$(LWS_LEADER_ADDRESS)": "10.0.0.1",
}


def flags_of(pod):
    values = {each["name"]: each.get("value", "10.0.0.1") for each in pod["spec"]["containers"][0]["env"]}
    return resolve_options(
        parse_command_line([], {name: FROM_THE_CONTROLLER.get(v, v) for name, v in values.items()}).read(), {}
    )


def test_the_pods_form_one_server_and_only_the_head_gets_requests():
    head, worker = flags_of(HEAD), flags_of(WORKER)
    assert (head.node_rank, worker.node_rank) == (0, 1)
    assert {(each.nnodes, each.num_shard, each.master_addr) for each in (head, worker)} == {(2, 2, "10.0.0.1")}
    assert HEAD["spec"]["containers"][0]["ports"] == [{"name": "http", "containerPort": head.port}]

    def selects(selector):
        return [selector.items() <= pod["metadata"]["labels"].items() for pod in (HEAD, WORKER)]

    assert selects(SERVICE["spec"]["selector"]) == [True, False]
    assert selects(POLICY["spec"]["podSelector"]["matchLabels"]) == [True, True]


def closed(schema):
    """As the API server reads it under strict validation: a field that is not listed is an error."""
    if not isinstance(schema, dict):
        return schema
    parts = {key: closed(value) for key, value in schema.items()}
    return (
        parts | {"additionalProperties": False} if schema.get("type") == "object" and "properties" in schema else parts
    )


@pytest.mark.skipif(not os.environ.get("LWS_CRD"), reason="LWS_CRD names no file")
def test_the_set_fits_its_schema():
    definition = yaml.safe_load(Path(os.environ["LWS_CRD"]).read_text())["spec"]
    (version,) = [
        each for each in definition["versions"] if f"{definition['group']}/{each['name']}" == SET["apiVersion"]
    ]
    validator = jsonschema.Draft4Validator(closed(version["schema"]["openAPIV3Schema"]))
    validator.validate(SET)
    assert not validator.is_valid(SET | {"spec": SET["spec"] | {"replica": 1}})
