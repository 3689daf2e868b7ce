"""Every way to launch a GEMM kernel on a problem, with the time that it should take."""

from collections.abc import Iterator

from cutegen._numbers import ceil_div
from cutegen.emitters.choice import Choice, Machine
from cutegen.emitters.gemm.spec import BLOCK, GemmSpec, PersistentSpec, SplitKSpec


def launches(spec: GemmSpec, m: int, n: int, k: int, machine: Machine) -> Iterator[Choice]:
    kb = ceil_div(k, BLOCK)
    if isinstance(spec, PersistentSpec):
        for c in (1, 2) if m > 128 and machine.sm_count > 1 else (1,):
            rows = ceil_div(m, spec.tile_m * c)
            tiles = rows * ceil_div(n, spec.tile_n)
            clusters = min(tiles, machine.sm_count // c)
            t = ceil_div(tiles, clusters) * (kb + 2) * (spec.tile_n * 4 + 200)
            yield Choice(spec, {"ctas": clusters * c, "cluster_ctas": c, "band": min(rows, 16 // c)}, t)
    else:
        assert isinstance(spec, SplitKSpec)
        tiles = ceil_div(m, spec.tile_m) * ceil_div(n, spec.tile_n)
        for s in (1, 2, 4, 8):
            if s > 1 and (machine.batch_invariant or s > kb or (machine.shared and s * tiles > machine.sm_count)):
                break
            t = ceil_div(tiles * s, machine.sm_count) * (ceil_div(kb, s) + 2) * (spec.tile_m * 3 + 200)
            for ctas in {tiles * s} if s > 1 else {min(tiles, machine.sm_count * r) for r in (1, spec.resident_ctas)}:
                yield Choice(spec, {"ctas": ctas, "cluster_ctas": s}, t)
