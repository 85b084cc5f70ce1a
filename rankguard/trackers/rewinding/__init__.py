"""Takes the files that a trainer's own loggers write back to the stage at which a job goes on."""
