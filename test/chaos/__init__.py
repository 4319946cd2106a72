"""Injects faults under load, and checks what each sink received against a ledger of commits."""
