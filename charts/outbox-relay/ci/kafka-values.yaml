# The least that is needed: the Secret `outbox-database` with the key `url`, and a destination.
config:
  destinations:
    stream:
      type: kafka
      topics: ["*"]
      bootstrap_servers: kafka:9092
