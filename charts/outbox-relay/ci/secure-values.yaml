# Kafka with SASL and TLS, a webhook and a payment API, in a namespace that limits traffic.
image: {repository: registry.example.com/outbox-relay}
database: {existingSecret: shop-database, key: relay-url}
migration:
  database: {key: owner-url}
envFrom:
  - secretRef: {name: outbox-secrets}
mounts:
  - {secret: kafka-ca, path: /etc/kafka}
config:
  source: /shop
  retention: 14d
  destinations:
    stream:
      type: kafka
      topics: [orders, users.*]
      bootstrap_servers: kafka.streaming.svc:9093
      producer:
        security.protocol: SASL_SSL
        sasl.mechanism: SCRAM-SHA-512
        sasl.username: outbox
        sasl.password: ${KAFKA_PASSWORD}
        ssl.ca.location: /etc/kafka/ca.crt
        message.max.bytes: 2000000
    crm:
      type: webhook
      topics: [orders]
      url: https://crm.example.com/hooks
      secrets: ["${CRM_SECRET}"]
      concurrency: 64
      retry: {max_attempts: 12, initial_delay: 5s}
    payments:
      type: api
      provider: stripe
      topics: [charges]
      url: https://api.stripe.com/v1/payment_intents
      headers: {Authorization: "Bearer ${STRIPE_KEY}"}
networkPolicy:
  enabled: true
  metricsFrom:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
  egress:
    - ports: [{port: 5432}, {port: 9093}, {port: 443}]
