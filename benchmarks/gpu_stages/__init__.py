"""The stages of gpu_check.py, and what runs them. stages.py lists them and says how to add one."""
