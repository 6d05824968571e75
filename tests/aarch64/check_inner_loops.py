"""Fails unless each multiply fills an inner loop. usage: check_inner_loops.py OBJDUMP LIBRARY"""

import re
import subprocess
import sys

TILE = 16  # The fewest multiplies that one has, for a row of two tokens.
BRANCH = re.compile(r"(b|bl|b\.\w+|[ct]bn?z|ret)\b")


def innermost_loops(listing):
    """The lines from a branch's target to the branch, if no other lies between."""
    run = []
    for address, text in re.findall(r"^ +(\w+):\t(.*)", listing, re.MULTILINE):
        run.append((address, text))
        if BRANCH.match(text):
            target, addresses = re.search(r"(\w+) <", text), [at for at, _ in run]
            if target and target[1] in addresses:
                yield [line for _, line in run[addresses.index(target[1]) :]]
            run = []


objdump, library = sys.argv[1:]
listing = subprocess.check_output([objdump, "-d", "--no-show-raw-insn", library], text=True)
loops = [*innermost_loops(listing)]
for name in ("fmla", "sdot", "usdot", "usmmla", "bfdot", "bfmmla"):
    counts = [(sum(line.startswith(f"{name}\t") for line in loop), loop) for loop in loops]
    full = [(count, loop) for count, loop in counts if count >= TILE]
    assert full, f"no inner loop has a tile of {name}"
    count, loop = max(full, key=lambda pair: pair[0] / len(pair[1]))
    assert not any(re.match(r"st[rp]\t.*\[sp", line) for line in loop), f"the loop of {name} spills"
    print(f"{name}: {count} of the {len(loop)} instructions of the densest loop")
