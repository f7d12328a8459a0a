"""Takes the options of vLLM that are not nybble's own settings, for `nybble serve` and `nybble.LLM` alike.

`table.py` says what becomes of each, `rules.py` has the kinds of entry, and `translation.py` applies them.
"""
