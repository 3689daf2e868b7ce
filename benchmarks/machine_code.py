"""Check that a change leaves the kernels' machine code as it was. It needs no GPU.

    python -m benchmarks.machine_code hash --arch sm90 > before.txt
    python -m benchmarks.machine_code hash --arch sm90 > after.txt    # in the changed checkout
    python -m benchmarks.machine_code compare before.txt after.txt

A listing has one line for each kernel: its name and the SHA-256 of its cubin's `.text` sections.
The rest of a cubin is left out, because it holds C++ names and so changes with a mere rename.
Two listings are comparable only if the same compiler made both.
"""

import argparse
import hashlib
import re
import struct
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from cutegen import CutegenError, archs
from cutegen.emitters import catalog
from cutegen.jit import build
from cutegen.runtime import bundle, manifest

_ELF64_LITTLE_ENDIAN = b"\x7fELF\x02\x01"
# The fields e_shoff, e_shentsize, e_shnum and e_shstrndx of an ELF64 file's header.
_FILE_HEADER = struct.Struct("<40xQ10xHHH")
# The fields sh_name, sh_offset and sh_size of a section's header.
_SECTION_HEADER = struct.Struct("<I20xQQ")
_LISTING_LINE = re.compile(r"(\w+) ([0-9a-f]{64})")


def text_hash(cubin: bytes) -> str:
    """Return the SHA-256 of a cubin's instructions, which lie in its `.text.*` sections."""
    if not cubin.startswith(_ELF64_LITTLE_ENDIAN):
        raise ValueError("the cubin is not a little-endian ELF64 file")
    table, entry_bytes, count, names_index = _FILE_HEADER.unpack_from(cubin)
    sections = [_SECTION_HEADER.unpack_from(cubin, table + i * entry_bytes) for i in range(count)]
    _, names_offset, _ = sections[names_index]
    code = b"".join(
        cubin[offset : offset + size]
        for name, offset, size in sections
        if cubin.startswith(b".text.", names_offset + name)
    )
    if not code:
        raise ValueError("the cubin has no .text section")
    return hashlib.sha256(code).hexdigest()


def hash_catalog(arch_name: str, patterns: Sequence[str]) -> dict[str, str]:
    """Hash the kernels that match, or else the whole catalog. Any not in the cache is compiled."""
    arch = archs.get(arch_name)
    specs = catalog.matching(arch, patterns) if patterns else catalog.catalog(arch)
    binaries = build.compile_all(specs, arch)
    return {
        spec.name: text_hash(binary.cubin) for spec, binary in zip(specs, binaries, strict=True)
    }


def hash_bundle(folder: Path) -> dict[str, str]:
    """Hash a bundle's kernels, whichever release of cutegen built it."""
    kernels = bundle.read(folder, manifest.remains(folder).release or build.release())
    return {kernel.name: text_hash(kernel.cubin) for kernel in kernels}


def read_listing(file: Path) -> dict[str, str]:
    """Read what the `hash` command printed. An empty listing would prove nothing, so it raises."""
    hashes = {}
    for number, line in enumerate(file.read_text(errors="replace").splitlines(), start=1):
        if not (match := _LISTING_LINE.fullmatch(line)):
            raise ValueError(f"line {number} of {file} is not a kernel's name and its hash")
        hashes[match[1]] = match[2]
    if not hashes:
        raise ValueError(f"{file} lists no kernel")
    return hashes


def differences(before: Mapping[str, str], after: Mapping[str, str]) -> list[str]:
    """Return one line for each kernel that was added, removed or changed."""
    lines = []
    for name in sorted({*before, *after}):
        if name not in before:
            lines.append(f"added {name}")
        elif name not in after:
            lines.append(f"removed {name}")
        elif before[name] != after[name]:
            lines.append(f"changed {name}")
    return lines


def _hash(options: argparse.Namespace) -> int:
    if options.bundle and options.patterns:
        raise ValueError("patterns select from a catalog, so they cannot be given with --bundle")
    if options.bundle:
        hashes = hash_bundle(options.bundle)
    else:
        hashes = hash_catalog(options.arch, options.patterns)
    for name, digest in sorted(hashes.items()):
        print(name, digest)
    return 0


def _compare(options: argparse.Namespace) -> int:
    before, after = read_listing(options.before), read_listing(options.after)
    lines, total = differences(before, after), len({*before, *after})
    print(*lines, f"{total - len(lines)} of {total} kernels have the same machine code", sep="\n")
    return 1 if lines else 0


def main(arguments: Sequence[str] | None = None) -> int:
    """Return the exit status: 1 if the listings differ, and 2 for an error."""
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.machine_code",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    commands = parser.add_subparsers(required=True, metavar="{hash,compare}")

    hashing = commands.add_parser("hash", help="print a listing")
    source = hashing.add_mutually_exclusive_group(required=True)
    source.add_argument("--arch", help="hash this target's catalog, compiling what is not cached")
    source.add_argument("--bundle", type=Path, help="hash this bundle's kernels")
    hashing.add_argument("patterns", nargs="*", help="kernel names, which may have wildcards")
    hashing.set_defaults(run=_hash)

    comparing = commands.add_parser("compare", help="compare two listings")
    comparing.add_argument("before", type=Path)
    comparing.add_argument("after", type=Path)
    comparing.set_defaults(run=_compare)

    options = parser.parse_args(arguments)
    try:
        return int(options.run(options))
    except (CutegenError, OSError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
