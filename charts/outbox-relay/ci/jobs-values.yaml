# Python jobs and a wrapped script, from an image that has your code and outbox-relay.
config:
  destinations:
    stream: {type: kafka, topics: ["*"], bootstrap_servers: "kafka:9092"}
scheduler:
  enabled: true
  module: shop.jobs
  image: {repository: registry.example.com/shop, tag: "1.4.2"}
cronJobs:
  nightly-report:
    schedule: "0 3 * * *"
    timeZone: Europe/Paris
    command: [python, -m, shop.report]
    image: {repository: registry.example.com/shop, tag: "1.4.2"}
    deadlineSeconds: 3600
