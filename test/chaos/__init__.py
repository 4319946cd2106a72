"""Injects faults under load, and checks what Kafka received against a ledger of commits."""
