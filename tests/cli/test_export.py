import csv
import json
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

from sidecar.receipts.format import link
from sidecar.receipts.tables import OCSF_VERSION


@pytest.mark.parametrize("form", ["log", "csv"])
def test_nothing_is_overwritten(invoke, chain, form):
    assert [invoke("export", "--out", "a", "--format", form).exit_code for _ in range(2)] == [0, 2]
    Path("file").touch()
    assert "Cannot use file" in invoke("export", "--out", "file", "--format", form).stderr


@pytest.fixture
def history(chain):
    chain.call(model="=1+1", session_id=" @x;-2\r\n")
    chain.decide(decision="deny", reason="UNAUTHENTICATED", agent=None, caller=None, model=None, provider=None)
    chain.decide(decision="escalate")
    spent = {"input_tokens": 11, "output_tokens": 7, "cost_micros": 42, "checks": [{"result": "FAIL"}]}
    chain.add("outcome", call=chain.decide(kind="model_call", provider="lab", model="big"), **spent)
    chain.settle("decided-earlier")
    chain.ship()
    return chain


def test_csv_has_a_row_for_each_call_and_no_formula(invoke, history):
    invoke("export", "--out", ".", "--format", "csv")
    rows = list(csv.DictReader(Path("calls.csv").read_text().splitlines()))
    assert [row["decision"] for row in rows] == ["allow", "deny", "escalate", "allow", ""]
    assert (rows[0]["tool"], rows[0]["session"], rows[0]["result"]) == ("'=1+1", "' @x;'-2\\r\\n", "PASS")
    assert [rows[3][name] for name in ("kind", "input_tokens", "cost_micros")] == ["model_call", "11", "42"]


@pytest.fixture
def events(invoke, history):
    invoke("export", "--out", ".", "--format", "ocsf")
    return [json.loads(line) for line in Path("calls.ocsf.jsonl").read_text().splitlines()]


def test_ocsf_says_what_was_decided_and_observed(events, history):
    assert [(event["action_id"], event["status_id"]) for event in events] == [(1, 1), (2, 2), (99, 0), (1, 2), (0, 1)]
    assert (events[0]["metadata"]["uid"], events[0]["src_endpoint"]["name"]) == (link(history.lines[1]), "pod-1")
    assert (events[3]["api"]["operation"], events[3]["unmapped"]["cost_micros"]) == ("big", 42)


def test_ocsf_fits_the_published_schema(request):
    ocsf = pytest.importorskip("ocsf_json_schema", reason="needs the package ocsf-json-schema")
    schemas = ocsf.OcsfJsonSchemaEmbedded(ocsf.get_ocsf_schema(OCSF_VERSION))
    validator = Draft202012Validator(schemas.get_class_schema("api_activity", ["security_control"]))
    for event in request.getfixturevalue("events"):
        validator.validate(event)
    assert not validator.is_valid(event | {"status_id": 7})
