"""Schedules requests onto workers, and speaks the OpenAI API."""
