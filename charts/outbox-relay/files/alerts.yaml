# The chart fills in $SCOPE and $LATE, and puts alerts.runbookUrl before each anchor.
- alert: OutboxNoRelay
  # Only a relay with a lease reports this, so it also goes when PostgreSQL is out of reach.
  expr: absent(outbox_unrouted_events{$SCOPE})
  for: 5m
  labels: {severity: critical}
  annotations:
    summary: No outbox relay is running and able to read its database.
    runbook_url: "#no-relay-is-running"
- alert: OutboxEventsLate
  expr: |-
    max by (namespace, job, destination) (outbox_backlog_oldest_age_seconds{$SCOPE}) > $LATE
    unless max by (namespace, job, destination) (outbox_destination_paused{$SCOPE}) == 1
  for: 5m
  labels: {severity: warning}
  annotations:
    summary: An event has waited {{ $value | humanizeDuration }} for {{ $labels.destination }}.
    runbook_url: "#the-backlog-is-growing"
- alert: OutboxDestinationFailing
  expr: max by (namespace, job, destination) (outbox_breaker_open{$SCOPE}) == 1
  for: 5m
  labels: {severity: critical}
  annotations:
    summary: "{{ $labels.destination }} is taking no events."
    runbook_url: "#a-destination-is-failing"
- alert: OutboxDestinationPaused
  expr: max by (namespace, job, destination) (outbox_destination_paused{$SCOPE}) == 1
  for: 1h
  labels: {severity: warning}
  annotations:
    summary: "{{ $labels.destination }} has been paused for over an hour."
    runbook_url: "#a-destination-is-paused"
- alert: OutboxDeadEvents
  expr: max by (namespace, job, destination) (outbox_dead_events{$SCOPE}) > 0
  for: 1m
  labels: {severity: warning}
  annotations:
    summary: "Dead deliveries to {{ $labels.destination }}: {{ $value }}."
    runbook_url: "#deliveries-are-dead"
- alert: OutboxCallsInDoubt
  expr: max by (namespace, job, destination) (outbox_in_doubt_events{$SCOPE}) > 0
  for: 1m
  labels: {severity: critical}
  annotations:
    summary: "Calls to {{ $labels.destination }} that may or may not have happened: {{ $value }}."
    runbook_url: "#deliveries-are-in-doubt"
- alert: OutboxUnroutedEvents
  expr: max by (namespace, job) (outbox_unrouted_events{$SCOPE}) > 0
  for: 15m
  labels: {severity: warning}
  annotations:
    summary: "Events that no destination takes: {{ $value }}."
    runbook_url: "#events-are-unrouted"
- alert: OutboxJobOverdue
  expr: max by (namespace, job, job_name) (outbox_job_overdue_seconds{$SCOPE}) > 0
  for: 10m
  labels: {severity: warning}
  annotations:
    summary: The job {{ $labels.job_name }} is {{ $value | humanizeDuration }} overdue.
    runbook_url: "#a-job-is-overdue"
- alert: OutboxJobFailed
  expr: max by (namespace, job, job_name) (outbox_job_last_outcome{$SCOPE,state="failed"}) == 1
  for: 10m
  labels: {severity: warning}
  annotations:
    summary: The latest run of the job {{ $labels.job_name }} failed.
    runbook_url: "#a-job-failed"
