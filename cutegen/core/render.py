"""Rendering a spec's templates."""

import re
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from cutegen.archs.arch import Feature
from cutegen.core import arguments, dsl, dtypes, expr_dsl
from cutegen.core.spec import Spec
from cutegen.runtime.artifact import Source

TEMPLATE_DIR = Path(__file__).parent.parent / "templates"
INCLUDE_DIR = TEMPLATE_DIR / "include"


def emit(spec: Spec) -> Source:
    """Render a spec's kernel and its Python binding."""
    environment = _environment()
    if spec.template_text is None:
        kernel = environment.get_template(spec.template)
    else:
        kernel = environment.from_string(spec.template_text)
    text = kernel.render(spec=spec)
    return Source(
        name=spec.name,
        cuda=_in_namespace(spec, text) if spec.language == "cpp" else text,
        binding=environment.get_template("binding.py.j2").render(spec=spec),
        include_dir=INCLUDE_DIR,
        shared_bytes=spec.shared.nbytes,
        language=spec.language,
        entry_point=spec.entry_point,
        parameter_bytes=tuple(map(dsl.parameter_bytes, spec.arguments)),
    )


def _in_namespace(spec: Spec, cuda: str) -> str:
    """Give all that follows the last #include a namespace, so that kernels can share a file."""
    end = max((line.end() for line in re.finditer(r"^#include .*\n", cuda, re.M)), default=0)
    template = _environment().get_template("common/namespace.cu.j2")
    return template.render(spec=spec, head=cuda[:end], body=cuda[end:].strip("\n"))


def _cute_tuple(values: tuple[int, ...], kind: str) -> str:
    return f"{kind}<{', '.join(f'Int<{value}>' for value in values)}>"


def _cpp_value(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATE_DIR),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.globals["Feature"] = Feature
    environment.filters.update(
        byte_size=dtypes.byte_size,
        camel=lambda name: name.title().replace("_", ""),
        cpp_type=dtypes.cpp_name,
        cpp_value=_cpp_value,
        cute_tuple=_cute_tuple,
        dsl_statements=expr_dsl.Printed,
        dsl_type=dsl.type_name,
        parameters=arguments.parameters,
        split_lines=str.splitlines,
        tensor_of=arguments.tensor_of,
        kind=lambda value: type(value).__name__,
    )
    return environment
