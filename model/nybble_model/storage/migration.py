"""Brings the manifest of a released format version to the newest one. No other code knows an older version."""

from typing import Any


def migrate(fields: dict[str, Any]) -> dict[str, Any]:
    """The fields of a nybble.json in the newest layout. `format_version` stays the one that was written."""
    if fields["format_version"] == 1:
        return _from_version_1(fields)
    return fields


def _from_version_1(fields: dict[str, Any]) -> dict[str, Any]:
    """Version 1 recorded no digests, and measured sensitivities only where they chose the widths.

    A damaged field is passed on as it is, for the manifest's validation to name.
    """
    source = fields.get("source")
    recipe = fields.get("recipe")
    is_measured = isinstance(recipe, dict) and recipe.get("allocation") == "measured"
    return fields | {
        "source": source | {"digest": None} if isinstance(source, dict) else source,
        "sensitivity_kind": "measured" if is_measured else "estimated",
        "files": None,
    }
