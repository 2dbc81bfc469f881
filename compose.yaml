# A relay with PostgreSQL and Kafka, for trying things out. See docs/deployment.md.
name: outbox

x-outbox: &outbox
  build: .
  environment:
    OUTBOX_DATABASE_URL: postgresql://postgres:try-it-out@postgres/postgres
    OUTBOX_CONFIG: /etc/outbox/outbox.toml
  configs:
    - {source: outbox, target: /etc/outbox/outbox.toml}
  cap_drop: [ALL]

services:
  postgres:
    image: postgres:17
    environment:
      POSTGRES_PASSWORD: try-it-out
    ports: ["127.0.0.1:5432:5432"]
    healthcheck:
      # Over TCP, which the image's temporary first server does not answer.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, postgres]
      interval: 2s
      retries: 30

  kafka:
    image: apache/kafka:4.0.0
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: INSIDE://:19092,HOST://:9092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: INSIDE://kafka:19092,HOST://localhost:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INSIDE:PLAINTEXT,HOST:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INSIDE
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
    ports: ["127.0.0.1:9092:9092"]

  migrate:
    <<: *outbox
    command: [migrate]
    depends_on:
      postgres: {condition: service_healthy}

  relay:
    <<: *outbox
    command: [relay]
    ports: ["127.0.0.1:9464:9464"]
    stop_grace_period: 35s
    restart: unless-stopped
    depends_on:
      migrate: {condition: service_completed_successfully}
      kafka: {condition: service_started}

configs:
  outbox:
    content: |
      listen = "0.0.0.0:9464"

      [destinations.stream]
      type = "kafka"
      topics = ["*"]
      bootstrap_servers = "kafka:19092"
