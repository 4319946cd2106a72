"""Checks that take minutes: a long outage, large loads, and thousands of captures or partitions."""
