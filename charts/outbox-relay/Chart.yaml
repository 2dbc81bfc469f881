apiVersion: v2
name: outbox-relay
description: Delivers events from a PostgreSQL outbox to Kafka, webhooks and APIs
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.27.0-0"
keywords: [outbox, postgresql, kafka, webhooks]
