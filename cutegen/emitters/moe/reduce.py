"""The kernel that adds up the weighted results of each token's experts."""

from dataclasses import dataclass
from functools import cached_property

from cutegen.core.arguments import Argument, Int32, Strided
from cutegen.core.dtypes import TYPES_16_BIT, DataType, short_name
from cutegen.core.roles import Role, Roles
from cutegen.core.smem import Region
from cutegen.core.spec import Spec, require
from cutegen.emitters.marlin.routing import choice_arguments


@dataclass(frozen=True, kw_only=True)
class SumSpec(Spec):
    op = "moe_sum"
    template = "moe/reduce.cu.j2"
    vector = 8

    dtype: DataType
    mapped: bool = False
    weighted: bool = True
    places: bool = False  # whether the experts' results are sorted by expert

    @cached_property
    def roles(self) -> Roles:
        return Roles((Role("worker", 4, "a thread has eight channels of one token"),))

    @cached_property
    def arguments(self) -> tuple[Argument, ...]:
        weights = Strided("router_weights", DataType.f32, 1, "[tokens * top_k]")
        assignments = [*choice_arguments(self.mapped), Int32("experts", "the local experts")]
        if self.places:
            places = Strided(
                "places", DataType.s32, 1, "[rows]: permuted indices into parts, or -1"
            )
            assignments = [places, Int32("rows", "tokens * top_k")]
        return (
            Strided("parts", self.dtype, 2, "[tokens * top_k, n]"),
            Strided("out", self.dtype, 2, "[tokens, n]", written=True),
            *([weights] if self.weighted else []),
            *assignments,
            Int32("top_k", "assignments per token"),
            Int32("n", "channels, a multiple of 8"),
        )

    def _validate(self) -> None:
        require(self.dtype in TYPES_16_BIT, f"dtype is {self.dtype}; it must be bf16 or fp16")
        require(not (self.places and self.mapped), "permuted indices take no expert map")

    def _name_words(self) -> list[str]:
        return [
            short_name(self.dtype),
            *(x for x in ("mapped", "weighted", "places") if getattr(self, x)),
        ]

    def _regions(self) -> list[Region]:
        return []
