"""Fails if ptxas made a kernel slow, which it reports as mere information.

Usage: check_ptxas.py BUILD_FOLDER
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# Serialised wgmma, waits that ptxas added to be safe, and register hand-overs that it dropped.
SLOWDOWN = re.compile(r"Potential Performance Loss|is injected|setmaxnreg.* ignored")
KERNEL = re.compile(r"Compiling entry function '(\S+)' for '(\w+)'")
# No one has timed the kernels on later chips, where a few spill some words.
TUNED_FOR = ("sm_80", "sm_90", "sm_90a")
LOCAL_MEMORY = re.compile(r"(\d+) bytes stack frame, (\d+) bytes spill stores")


def faults(log: str) -> Iterator[str]:
    kernel = target = ""
    for line in log.splitlines():
        if match := KERNEL.search(line):
            kernel, target = match.groups()
        elif SLOWDOWN.search(line):
            yield line
        elif target not in TUNED_FOR:
            continue
        elif (match := LOCAL_MEMORY.search(line)) and any(map(int, match.groups())):
            yield f"{kernel} for {target} uses local memory:{line}"


def main(build: Path) -> int:
    log = "\n".join(path.read_text() for path in sorted(build.rglob("*.cu.o.log")))
    kernels, found = len(KERNEL.findall(log)), list(faults(log))
    print(*found, f"ptxas: {kernels} kernels, {len(found)} faults", sep="\n")
    return 1 if found or not kernels else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
