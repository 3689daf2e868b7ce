"""All families' cases, by title. A test fails if a registered schedule is reached by none."""

from cutegen.check import attention_cases, fusion_cases, gemm_cases, indexer_cases, marlin_cases

_MODULES = gemm_cases, marlin_cases, attention_cases, indexer_cases, fusion_cases
CASES = {case.title: case for module in _MODULES for case in module.CASES}
