"""The wgmma prefill schedule for head dim 512, whose CTAs work in clusters of two."""

from dataclasses import dataclass, replace
from functools import cached_property

from cutegen.archs.arch import WARPGROUP_WARPS, WGMMA_M, Feature
from cutegen.core.dtypes import TYPES_16_BIT, DataType
from cutegen.core.pipeline import Barriers, Pipeline
from cutegen.core.roles import Role, Roles
from cutegen.core.smem import Region
from cutegen.core.spec import require
from cutegen.core.tile import Buffer, Tile
from cutegen.emitters.attention import configs
from cutegen.emitters.attention.configs import ClusterPrefillConfig
from cutegen.emitters.attention.heads import WORK_QUEUE_STAGES
from cutegen.emitters.attention.prefill import PREFILL, TmaPrefillSpec, atom_tiles
from cutegen.emitters.attention.problem import WIDEST, Features

_HANDOFF_STAGES = 2
_CLAIM_SLOTS = 2  # see share_claim


@PREFILL.register(configs.PREFILL_CLUSTER)
@dataclass(frozen=True, kw_only=True)
class ClusterPrefillSpec(TmaPrefillSpec):
    template = "attention/prefill_cluster.cu.j2"
    needs = (Feature.WGMMA, Feature.CLUSTERS)
    cluster_ctas = 2
    value_columns = WIDEST
    takes_masks = False  # each CTA would drop other blocks than its peer
    chunk_columns = 128
    chunks = WIDEST // chunk_columns

    held_chunks: int
    lead_chunks: int

    @classmethod
    def fit_config(
        cls,
        config: ClusterPrefillConfig,
        dtype: DataType,
        cache: DataType | None,
        features: Features,
    ) -> ClusterPrefillConfig:
        return config

    @property
    def tile_rows(self) -> int:
        return WGMMA_M

    @cached_property
    def roles(self) -> Roles:
        # With fewer than 176 registers for the value warps, ptxas serializes their wgmmas.
        value, score, producer = (176, 120, 40) if self.held_chunks == 1 else (176, 128, 32)
        return Roles(
            (
                Role("value", 8, "P V, with half of the columns in each warpgroup", value),
                Role("score", 4, "Q K^T and the softmax", score),
                Role("key_producer", 1, "producer: claims tiles, and loads Q and K", producer),
                Role("value_producer", 1, "producer: loads V", producer),
                Role("spare", 2, "exit at once", producer),
            )
        )

    @cached_property
    def _operands(self) -> tuple[Buffer, Buffer, Buffer]:
        chunk = self.dtype, self.block_keys, self.chunk_columns
        return (
            atom_tiles("q", self.dtype, self.tile_rows, self.dim, 1),
            atom_tiles("k", *chunk, self.stages),
            atom_tiles("v", *chunk, self.chunks),
        )

    @cached_property
    def pipelines(self) -> tuple[Pipeline, ...]:
        value, score, key_producer, value_producer, _ = self.roles.members
        q, k, v = self._operands
        work = self._work_queue(WORK_QUEUE_STAGES)
        probs = Tile(self.dtype, self.tile_rows, self.block_keys)
        factors = Tile(DataType.f32, 1, self.tile_rows)
        handed = (
            Buffer("probs", probs, _HANDOFF_STAGES, "P, by thread"),
            Buffer("factors", factors, _HANDOFF_STAGES, "what rescales each row of the output"),
        )
        chunk_reader = replace(value, warps=WARPGROUP_WARPS)  # a stage of V has only one warpgroup
        return (
            Pipeline("tiles", (), (work,), key_producer, (value, score, value_producer)),
            Pipeline("queries", (q,), (), None, (score,)),
            Pipeline("keys", (k,), (), None, (score,), multicast=True),
            Pipeline("values", (v,), (), value_producer, (chunk_reader,), multicast=True),
            Pipeline("handoff", (), handed, score, (value,), by_warps=True),
        )

    def _validate(self) -> None:
        super()._validate()
        require(
            self.dtype in TYPES_16_BIT and self.cache in (None, self.dtype),
            f"dtype is {self.dtype} and cache is {self.cache}; {self.template} takes only bf16 or "
            "fp16 queries, keys and values",
        )
        self._require_among(
            dim=(WIDEST,),
            dim_v=(WIDEST,),
            masked=(False,),
            block_keys=(64,),
            stages=(self.chunks, self.chunks + 1),
            held_chunks=(1, 2),
            lead_chunks=range(1, self.chunks + 1),
        )

    def _name_words(self) -> list[str]:
        sizes = f"{self.tile_rows}x{self.block_keys}x{self.stages}"
        return self._named(sizes, "cluster", f"held{self.held_chunks}lead{self.lead_chunks}")

    def _regions(self) -> list[Region]:
        return [
            *(buffer for pipeline in self.pipelines for buffer in pipeline.buffers),
            Buffer("claim", Tile(DataType.f32, 1, 4), _CLAIM_SLOTS, "the next tile's index"),
            *self.pipelines,
            Barriers("landed", self.chunks, "a chunk of V with keys to zero has arrived"),
            Barriers("claimed", _CLAIM_SLOTS, "the next tile's index has arrived"),
        ]
