"""The regular expressions of JSON Schema's `pattern` and `format`, for a string that is not written as JSON."""

import re

_ANYTHING = "(?s:.*)"
_ATOM = re.compile(r"\\.|\[(?:\\.|[^\]])*\]?|.", re.DOTALL)  # an escape, a class of characters, or one character

_MONTH_AND_DAY = "(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31"
_FOURTH = "(?:0[48]|[2468][048]|[13579][26])"
_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_DATE = f"(?:{_YEAR}-(?:{_MONTH_AND_DAY})|(?:[0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
_CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]+)?(?:Z|[+-]{_CLOCK})"
_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_LABEL = "[A-Za-z0-9]+(?:-+[A-Za-z0-9]+)*"
_HOST = rf"{_LABEL}(?:\.{_LABEL})*"
_URI_TEXT = "(?:[A-Za-z0-9._~!$&'()*+,;=:@/?-]|%[0-9A-Fa-f]{2})*"

FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "ipv4": rf"{_OCTET}(?:\.{_OCTET}){{3}}",
    "hostname": _HOST,
    "email": rf"[A-Za-z0-9_%+'-]+(?:\.[A-Za-z0-9_%+'-]+)*@{_HOST}",
    "uri": f"[A-Za-z][A-Za-z0-9+.-]*:{_URI_TEXT}(?:#{_URI_TEXT})?",
}


def whole_match(pattern: str) -> str:
    """A pattern for the whole of each text in which `pattern` is found. It is anchored only where it says so."""
    branches: list[list[str]] = [[]]
    depth = 0
    for atom in _ATOM.findall(pattern):
        depth += {"(": 1, ")": -1}.get(atom, 0)
        if atom == "|" and depth == 0:
            branches.append([])
        else:
            branches[-1].append(atom)
    return "|".join(map(_whole_branch, branches))


def _whole_branch(atoms: list[str]) -> str:
    atoms = atoms[1:] if atoms[:1] == ["^"] else [_ANYTHING, *atoms]
    atoms = atoms[:-1] if atoms[-1:] == ["$"] else [*atoms, _ANYTHING]
    return "".join(atoms)
