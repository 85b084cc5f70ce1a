"""From the task that the user named to a running worker: forked from the warm template, or fresh."""
