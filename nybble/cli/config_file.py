"""Reads the YAML file of `nybble serve --config`, whose keys are flags without their dashes, as in vLLM."""

import re
from pathlib import Path
from typing import Any

import yaml

from nybble_model.errors import NybbleError, first_line
from nybble_model.textfiles import read_text

_NULL = "tag:yaml.org,2002:null"
_REMEDY = "Write a flag and its value on each line, as in `max-model-len: 32k`."


def read_config_file(path: Path) -> list[tuple[str, Any]]:
    """The file's flags, each with a text, a list of texts, a dict, or None for `null`.

    A plain value stays the text that it is, as on a command line. YAML would make a number of the revision 0123456.
    """
    text = read_text(path)
    try:
        loader = yaml.SafeLoader(text)
        root = loader.get_single_node()
        if not isinstance(root, yaml.MappingNode):
            raise NybbleError(f"{path} does not hold flags and their values.", _REMEDY)
        entries = [(key, _value_of(node, loader)) for key, node in root.value]
    except yaml.MarkedYAMLError as error:  # its own text would quote the line, which may hold a key
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = re.sub(r"(alias|tag|handle) '.*'", r"\1", str(error.problem))  # a key may begin with * or !
        raise NybbleError(f"{path} is not valid YAML: {problem}, on line {line}.", _REMEDY) from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise NybbleError(f"{path} is not valid YAML: {first_line(error)}.", _REMEDY) from None

    flags: dict[str, tuple[str, Any]] = {}
    for key, value in entries:
        place = f"Line {key.start_mark.line + 1} of {path}"
        if not isinstance(key, yaml.ScalarNode):
            raise NybbleError(f"{place} does not begin with a flag.", _REMEDY)
        name = key.value.strip().lstrip("-")
        if name.replace("_", "-") in flags:
            raise NybbleError(f"{place} sets {name} again.", "Keep one of the two.")
        flags[name.replace("_", "-")] = (f"--{name}", value)
    return list(flags.values())


def _value_of(node: yaml.Node, loader: yaml.SafeLoader) -> Any:
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag == _NULL and node.value else node.value
    if isinstance(node, yaml.SequenceNode) and all(isinstance(item, yaml.ScalarNode) for item in node.value):
        return [item.value for item in node.value]
    return loader.construct_document(node)
