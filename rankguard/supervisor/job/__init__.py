"""The job's state machine, and the facts that the handlers share."""
