"""Downloads the wheels that gpu_check.py needs on a GPU machine with no network, at the versions installed here."""

import subprocess
import sys
import tomllib
from argparse import ArgumentDefaultsHelpFormatter, ArgumentParser
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

from harness import CHECKOUT
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

# What such a machine has, with all that they need. They are large, or tied to each other's versions.
USUAL = [
    "torch",
    "triton",
    "transformers",
    "huggingface-hub",
    "tokenizers",
    "safetensors",
    "numpy",
    "matplotlib",
    "pyarrow",
]
_GLIBC_MINORS = range(5, 36)  # up to Ubuntu 22.04's. pip matches each tag exactly.


def pinned_requirements(present: Iterable[str], python_version: str, machine: str) -> list[str]:
    """NAME==VERSION for each of pyproject.toml's dependencies and theirs, short of those that are `present`."""
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    target = {
        "python_version": python_version,
        "python_full_version": f"{python_version}.0",
        "sys_platform": "linux",
        "platform_system": "Linux",
        "platform_machine": machine,
    }
    skipped = set(map(canonicalize_name, present))
    versions: dict[str, str] = {}
    visited = set()
    pending = [(text, "") for text in project["dependencies"]]  # each with the extra under which it is listed
    while pending:
        text, extra = pending.pop()
        requirement = Requirement(text)
        name = canonicalize_name(requirement.name)
        if name in skipped or (requirement.marker and not requirement.marker.evaluate(target | {"extra": extra})):
            continue
        versions[name] = metadata.version(name)
        for own_extra in ("", *requirement.extras):
            if (name, own_extra) not in visited:
                visited.add((name, own_extra))
                pending += [(need, own_extra) for need in metadata.requires(name) or []]
    return [f"{name}=={version}" for name, version in sorted(versions.items())]


def main() -> None:
    parser = ArgumentParser(description=__doc__, formatter_class=ArgumentDefaultsHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="a new or empty folder, for gpu_check.py's --wheels")
    parser.add_argument("--python-version", default="3.12", help="of that machine")
    parser.add_argument("--machine", choices=["x86_64", "aarch64"], default="x86_64", help="its processor")
    parser.add_argument("--present", nargs="*", default=USUAL, metavar="NAME", help="the packages that it has")
    args = parser.parse_args()
    if any(args.out.glob("*.whl")):
        sys.exit(f"Error: {args.out} already holds wheels, and two versions of one cannot be installed. Empty it.")
    try:
        pins = pinned_requirements(args.present, args.python_version, args.machine)
    except metadata.PackageNotFoundError as error:
        sys.exit(f"Error: {error.name} is not installed here. Run `make install`, and use .venv/bin/python.")

    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in _GLIBC_MINORS)]
    flags = [f"--platform={tag}_{args.machine}" for tag in reversed(tags)]
    flags += ["--quiet", "--no-deps", "--only-binary=:all:", f"--python-version={args.python_version}"]
    if subprocess.run([sys.executable, "-m", "pip", "download", *flags, "--dest", args.out, *pins]).returncode:
        sys.exit("Error: pip cannot download them all. If that machine has the one named above, add it to --present.")
    wheels = list(args.out.glob("*.whl"))
    print(f"{len(wheels)} wheels, {sum(wheel.stat().st_size for wheel in wheels) / 1e6:.0f} MB, are in {args.out}.")


if __name__ == "__main__":
    main()
