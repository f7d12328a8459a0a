"""Compares decoding from the weight cache's mapped file with decoding from memory, for a model that fits.

The two engines take turns, so a drift in the machine's speed hits both. With --small-pages the file gets no huge
pages, as on a file system that has none.
"""

import argparse
import mmap
import os
import time
from pathlib import Path
from statistics import median, quantiles

import harness  # noqa: F401 (makes the checkout importable)

from nybble import LLM
from nybble_kernels.cache import cache_root

_NUM_TOKENS = 4


def seconds_to_decode(llm: LLM) -> float:
    time.sleep(0.005)  # for the other engine's threads to stop spinning
    started_s = time.perf_counter()
    llm.generate([100], max_tokens=_NUM_TOKENS, temperature=0, ignore_eos=True)
    return time.perf_counter() - started_s


def drop_cached_pages() -> None:
    """The page cache keeps pages in the sizes in which they were first read."""
    for path in cache_root().glob("weights-*/*.weights"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--rounds", type=int, default=80)
    parser.add_argument("--small-pages", action="store_true")
    args = parser.parse_args()

    settings = {"max_model_len": 64, "max_num_seqs": 1, "num_speculative_tokens": 0, "verify": False, "progress": False}
    in_memory = LLM(args.model, weight_cache="off", **settings)
    drop_cached_pages()
    if args.small_pages:
        mmap.MADV_HUGEPAGE = mmap.MADV_NOHUGEPAGE
    mapped = LLM(args.model, weight_cache="on", **settings)

    pairs = []
    for index in range(1 + args.rounds):
        order = [in_memory, mapped] if index % 2 else [mapped, in_memory]
        seconds = {llm: seconds_to_decode(llm) for llm in order}
        pairs.append((seconds[in_memory], seconds[mapped]))
    del pairs[0]  # it warms both up
    low, middle, high = quantiles(memory_s / mapped_s for memory_s, mapped_s in pairs)
    words = Path("/proc/self/smaps_rollup").read_text().split()
    print(f"From memory: {_NUM_TOKENS / median(memory_s for memory_s, _ in pairs):.1f} tokens/s")
    print(f"Mapped: {middle:.3f} times that, with quartiles of {low:.3f} and {high:.3f}")
    print(f"Files in huge pages: {int(words[words.index('FilePmdMapped:') + 1]) * 1024 / 1e6:.0f} MB")


if __name__ == "__main__":
    main()
