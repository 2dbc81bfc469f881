"""What the webhook and API adapters share."""
