"""Compares the replicas, to find silent corruption."""
