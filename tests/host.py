"""Building the shipped C++ schedulers for the host."""

import ctypes
import subprocess

from cutegen.core.render import INCLUDE_DIR

HOST_WARP = """
struct HostWarp {
  using PerLane = int[32];
  template <class F> static void each(F f) { for (int lane = 0; lane < 32; ++lane) f(lane); }
  template <class F> static int sum(F f) { int s = 0; each([&](int i) { s += f(i); }); return s; }
  template <class F> static int most(F f) {
    int found = 0;
    each([&](int lane) { found = int(f(lane)) > found ? f(lane) : found; });
    return found;
  }
  template <class F> static unsigned ballot(F f) {
    unsigned bits = 0;
    each([&](int lane) { bits |= unsigned(f(lane)) << lane; });
    return bits;
  }
  static void running_sums(const PerLane& values, PerLane& sums) {
    each([&](int lane) { sums[lane] = values[lane] + (lane ? sums[lane - 1] : 0); });
  }
  static int count(unsigned bits) { return __builtin_popcount(bits); }
};
"""


def built(source, folder):
    """A signed overflow aborts."""
    library = folder / "host.so"
    flags = ["-std=c++17", "-O1", "-ftrapv", "-shared", "-fPIC", f"-I{INCLUDE_DIR}", "-xc++"]
    subprocess.run(
        ["g++", *flags, "-", "-o", library], input=HOST_WARP + source, text=True, check=True
    )
    return ctypes.CDLL(str(library))


def as_arrays(arguments):
    return [(ctypes.c_int * len(x))(*x) if isinstance(x, list) else x for x in arguments]
