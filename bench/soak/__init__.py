"""Checks that take minutes: a long outage, and large transactions, backlogs and numbers of outboxes."""
