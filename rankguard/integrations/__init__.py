"""Recovery in place under other projects' trainers. Each is a client of `TrainerLoop`."""
