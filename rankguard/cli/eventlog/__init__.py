"""Reads a job's events.jsonl into launches and incidents, for `status` and `report`."""
