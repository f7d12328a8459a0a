"""Scheduling and KV block accounting, in pure Python."""
