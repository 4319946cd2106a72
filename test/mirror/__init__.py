"""Random tables and scripts, and a check that the events of each rebuild its table. See test_mirror.py."""
