"""The names of a model's graphs in each layout, and finding them again."""

from __future__ import annotations

import re
from pathlib import Path

from exporter.errors import InvalidInputError, ModelFileError

PAIR_KEY = "onnx_ops.pair"  # graphs that were exported together have the same value here
HUB_FOLDER = "onnx"

# Any other role is a component of a diffusers pipeline, which has a folder of its own.
_STEMS = {
    "model": "model",
    "decoder": "decoder_model",
    "merged decoder": "decoder_model_merged",
    "vision model": "vision_model",
    "encoder": "encoder_model",
    "vision encoder": "vision_encoder",
    "text model": "text_model",
}
_SUFFIX = "(_(?:fp16|bf16|fp64|int8|q4)(?:f16|bf16|fp64)?)?"
# The main graphs that a role can stand beside, by their names in a folder.
_MAIN_OF = {
    "encoder": f"decoder_model(?:_merged{_SUFFIX})?",
    "vision encoder": f"model{_SUFFIX}",
    "text model": f"vision_model{_SUFFIX}",
}
_MAIN = ("model", "decoder_model", "decoder_model_merged", "vision_model", "vae_decoder/model")
_PRECISIONS = {"float16": "fp16", "bfloat16": "bf16", "float64": "fp64"}


def hub_suffix(dtype: str | None, quantization: str | None = None) -> str:
    """As in `model_fp16.onnx`, `model_int8.onnx`, `model_q4.onnx` and `model_q4f16.onnx`."""
    precision = _PRECISIONS.get(dtype or "", "")
    if quantization:
        return f"_{'q4' if '4' in quantization else 'int8'}{precision.replace('fp16', 'f16')}"
    return precision and f"_{precision}"


def is_component(role: str) -> bool:
    return role not in _STEMS


def graph_in(folder: Path, role: str, suffix: str | None = None) -> Path:
    """With a suffix, even an empty one, in the Hub's layout."""
    if is_component(role):
        return folder / role / "model.onnx"
    return folder / f"{_STEMS[role]}.onnx" if suffix is None else folder / HUB_FOLDER / f"{_STEMS[role]}{suffix}.onnx"


def graph_beside(main: Path, role: str) -> Path:
    if is_component(role):
        if main.parts[-2:] == ("vae_decoder", "model.onnx"):
            return graph_in(main.parents[1], role)
    elif match := re.fullmatch(_MAIN_OF[role], main.stem):
        return main.with_name(f"{_STEMS[role]}{match[1] or ''}.onnx")
    return main.with_suffix(f".{role.replace(' ', '_')}.onnx")


def is_merged(graph: Path) -> bool:
    return graph.name.startswith(_STEMS["merged decoder"])


def find_main_graph(path: Path) -> Path:
    """The file itself; or in a folder of either layout, the graph that the others serve."""
    if not path.is_dir():
        return path
    for folder in (path, path / HUB_FOLDER):
        usual = [file for stem in _MAIN if (file := folder / f"{stem}.onnx").is_file()]
        if graphs := usual or [graph for graph in sorted(folder.glob("*.onnx")) if not _is_helper(graph)]:
            break
    if len(graphs) != 1:
        found = f"{len(graphs)} models ({', '.join(graph.name for graph in graphs)})" if graphs else "no models"
        raise ModelFileError(f"the folder {path} holds {found}; name the .onnx file to use")
    return graphs[0]


def find_only_graph(path: Path) -> Path:
    """The file itself, or the graph of a folder that runs without another."""
    main = find_main_graph(path)
    helpers = helpers_of(main) if path.is_dir() else []
    if helpers and main.parent.name != "vae_decoder" and main.stem == "model":
        return main  # a language model, whose image encoder is optional
    if helpers:
        raise InvalidInputError(f"{path} holds several graphs; name one of {', '.join(map(str, [*helpers, main]))}")
    return main


def helpers_of(main: Path) -> list[Path]:
    """The other graphs of the same model."""
    if main.parts[-2:] == ("vae_decoder", "model.onnx"):
        return [graph for graph in sorted(main.parents[1].glob("*/model.onnx")) if graph != main]
    return [path for role in (*_MAIN_OF, "vae_encoder") if (path := graph_beside(main, role)).is_file()]


def _is_helper(graph: Path) -> bool:
    in_folder = any(re.fullmatch(_STEMS[role] + _SUFFIX, graph.stem) for role in _MAIN_OF)
    is_rejected = re.search(r"\.(rejected|unvalidated)\d*$", graph.stem)  # set aside by an export
    return (
        in_folder
        or bool(is_rejected)
        or graph.stem.endswith(tuple(f".{role.replace(' ', '_')}" for role in (*_MAIN_OF, "vae_encoder")))
    )
