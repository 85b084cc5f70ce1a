"""Watches what the variables lead to, and keeps an entry for each field that has changed."""
