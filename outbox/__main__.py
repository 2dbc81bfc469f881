from outbox.relay.cli import main

main()
