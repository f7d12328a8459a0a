"""The APIs that the server speaks. Each has its request schema, its reply schema and its routes together.

Requests are pydantic models. Replies are built as plain dicts, which is quicker, and TypedDicts state their schemas.
"""
