import re
import subprocess

import yaml

from tests.deploy.chart import alert_rules, panel_queries
from tests.rig.docs import ROOT
from tests.rig.tools import tool

OURS = 'namespace="shop",job="shop-outbox-relay"'
SCOPE = {"namespace": "shop", "job": "shop-outbox-relay"}
CRM = {"destination": "crm"}
BILLING = {"job_name": "billing"}

# An alert's series while it is wrong, its labels, the minutes until it fires, and its summary.
TROUBLES = {
    "OutboxEventsLate": (
        ("outbox_backlog_oldest_age_seconds", CRM, 600),
        (CRM, 5, "An event has waited 10m 0s for crm."),
    ),
    "OutboxDestinationFailing": (
        ("outbox_breaker_open", CRM, 1),
        (CRM, 5, "crm is taking no events."),
    ),
    "OutboxDestinationPaused": (
        ("outbox_destination_paused", CRM, 1),
        (CRM, 60, "crm has been paused for over an hour."),
    ),
    "OutboxDeadEvents": (("outbox_dead_events", CRM, 3), (CRM, 1, "Dead deliveries to crm: 3.")),
    "OutboxCallsInDoubt": (
        ("outbox_in_doubt_events", CRM, 2),
        (CRM, 1, "Calls to crm that may or may not have happened: 2."),
    ),
    "OutboxUnroutedEvents": (
        ("outbox_unrouted_events", {}, 4),
        ({}, 15, "Events that no destination takes: 4."),
    ),
    "OutboxJobOverdue": (
        ("outbox_job_overdue_seconds", BILLING, 120),
        (BILLING, 10, "The job billing is 2m 0s overdue."),
    ),
    "OutboxJobFailed": (
        ("outbox_job_last_outcome", BILLING | {"state": "failed"}, 1),
        (BILLING, 10, "The latest run of the job billing failed."),
    ),
}


def promtool(*arguments):
    result = subprocess.run([tool("promtool"), *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def series(name, labels, values, scope=OURS):
    pairs = "".join(f',{key}="{value}"' for key, value in labels.items())
    return {"series": f"{name}{{{scope}{pairs}}}", "values": values}


def rules_by_name(values=None):
    return {rule["alert"]: rule for rule in alert_rules(values)["groups"][0]["rules"]}


def test_each_alert_fires_once_for_lasting_trouble_and_not_otherwise(tmp_path):
    rules = rules_by_name()
    assert rules.keys() == TROUBLES.keys() | {"OutboxNoRelay"}

    def quiet(alert, minute):
        return {"alertname": alert, "eval_time": f"{minute}m", "exp_alerts": []}

    def firing(alert, minute, labels, summary):
        expected = {
            "exp_labels": SCOPE | labels | rules[alert]["labels"],
            "exp_annotations": rules[alert]["annotations"] | {"summary": summary},
        }
        return quiet(alert, minute) | {"exp_alerts": [expected]}

    def case(inputs, *checks):
        return {"interval": "1m", "input_series": inputs, "alert_rule_test": list(checks)}

    cases = []
    for alert, ((name, labels, value), (kept, minutes, summary)) in TROUBLES.items():
        # Healthy until minute 70, on two pods, beside another release that is always in trouble.
        values = f"0x69 {value}x70"
        inputs = [series(name, labels | {"pod": pod}, values) for pod in "ab"]
        inputs.append(series(name, labels, f"{value}x140", 'namespace="shop",job="other"'))
        checks = quiet(alert, 69 + minutes), firing(alert, 70 + minutes, kept, summary)
        cases.append(case(inputs, *checks))
    gone = "No outbox relay is running and able to read its database."
    cases += [
        case(
            [series("outbox_unrouted_events", {}, "0x20 stale")],
            quiet("OutboxNoRelay", 25),
            firing("OutboxNoRelay", 26, {}, gone),
        ),
        case(
            [
                series("outbox_backlog_oldest_age_seconds", CRM, "900x30"),
                series("outbox_destination_paused", CRM, "1x30"),
            ],
            quiet("OutboxEventsLate", 30),
        ),
    ]
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(alert_rules()))
    (tmp_path / "t.yaml").write_text(yaml.safe_dump({"rule_files": ["rules.yaml"], "tests": cases}))
    promtool("test", "rules", tmp_path / "t.yaml")


def test_every_panels_query_parses(tmp_path):
    queries = [query.replace("$__rate_interval", "5m") for query in panel_queries()]
    rules = [{"record": f"panel:{number}", "expr": query} for number, query in enumerate(queries)]
    assert rules
    (tmp_path / "r.yaml").write_text(yaml.safe_dump({"groups": [{"name": "p", "rules": rules}]}))
    promtool("check", "rules", tmp_path / "r.yaml")


def test_every_alert_links_to_a_section_of_the_runbook():
    headings = re.findall(r"^#+ (.+)", (ROOT / "docs/runbook.md").read_text(), re.MULTILINE)
    anchors = {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings}
    for rule in rules_by_name().values():
        page, _, anchor = rule["annotations"]["runbook_url"].partition("#")
        assert page == "https://git.example.com/outbox-relay/docs/runbook.md"
        assert anchor in anchors


def test_an_alert_can_be_left_out():
    left = rules_by_name({"alerts": {"disabled": ["OutboxJobFailed"]}})
    assert rules_by_name().keys() - left.keys() == {"OutboxJobFailed"}
