"""The trainer's config: its schema, its checks, and the plan that is made from it."""
