"""Fails if an inner loop of an Arm micro-kernel moves a vector to or from the stack.

python spills.py OBJECT...
"""

import re
import subprocess
import sys

PRODUCT = re.compile(r"(fmla|bfdot|sdot|usmmla|smull2?|smlal2?)\s")
SPILL = re.compile(r"(ldu?r|stu?r|ldp|stp)\s+[qz]\d+,.*\[sp|(ld1w|st1w)\s.*\[sp")
JUMP = re.compile(r"(?:b\.\w+|b|[ct]bn?z)\s.*?\b([0-9a-f]+) <")


def kernels_of(path):
    """Each register tile's name, and its instructions by address."""
    command = ["aarch64-linux-gnu-objdump", "--disassemble", "--demangle", "--no-show-raw-insn"]
    listing = subprocess.run([*command, path], capture_output=True, text=True, check=True).stdout
    for function in listing.split("\n\n"):
        name, _, body = function.partition("\n")
        if "multiply_registers" in name:
            lines = re.findall(r"^ *([0-9a-f]+):\t(.*)", body, re.MULTILINE)
            yield name, {int(address, 16): text for address, text in lines}


def stretches_of_products(code):
    """From the first product to the last, in each loop that multiplies and holds no other."""
    jumps = {address: JUMP.match(text) for address, text in code.items()}
    loops = [(int(jump[1], 16), end) for end, jump in jumps.items() if jump]
    loops = [(start, end) for start, end in loops if start < end]
    for start, end in loops:
        if any(start <= a and b <= end and (a, b) != (start, end) for a, b in loops):
            continue
        body = [text for address, text in code.items() if start <= address <= end]
        if any(text.startswith(("ret", "bl\t")) for text in body):
            continue
        # An integer tile scales its sums with fmla after each group, and adds them up in memory.
        places = [i for i, text in enumerate(body) if PRODUCT.match(text)]
        integers = [i for i in places if not body[i].startswith("fmla")]
        if integers:
            yield body[integers[0] : integers[-1] + 1]
        elif places:
            yield body


def main():
    loops = faults = 0
    for path in sys.argv[1:]:
        for name, code in kernels_of(path):
            for stretch in stretches_of_products(code):
                loops += 1
                if spills := list(filter(SPILL.match, stretch)):
                    faults += 1
                    print(f"{len(spills)} spills in {name[:200]}")
    print(f"Arm's micro-kernels: {loops} inner loops, {faults} with spills")
    sys.exit(1 if faults or not loops else 0)


if __name__ == "__main__":
    main()
