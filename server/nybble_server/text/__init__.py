"""Turns conversations into prompts and grammars, and tokens into text, reasoning and tool calls. No web stack."""
