"""From prompts, sounds and pictures to text, with an exported model and the files that were saved beside it."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import torch
import transformers

from exporter.errors import InvalidInputError, ModelFileError
from exporter.generation.decoding import Generator, Tensors
from exporter.generation.media import read_audio, read_image
from exporter.generation.prompts import PromptEncoder
from exporter.generation.request import DEFAULT_NEW_TOKENS, File, Generation, Request, Segment
from exporter.generation.session_model import SessionModel, WhisperSessionModel
from exporter.generation.settings import end_tokens_of, settings_for
from exporter.generation.stopping import StopStrings
from exporter.generation.streaming import TextStream
from exporter.hub.folder.graph_files import find_main_graph
from exporter.hub.folder.sidecar_files import find_sidecar_files
from exporter.hub.graphs.layouts import member_of, setting, tokenizer_of
from exporter.hub.sources.checkpoints import Checkpoint, loading_errors
from exporter.hub.sources.pretrained import load_processor, quiet_transformers
from exporter.runtime.signature import listed

_Member = TypeVar("_Member")
_WHISPER_PROMPT = 4  # the start, the language, the task, and "no timestamps"


class TextGenerator:
    def __init__(self, path: File, provider: str = "auto", *, trust_remote_code: bool = False) -> None:
        graph = find_main_graph(Path(path))
        self.graphs = Generator(graph, provider)
        folder = find_sidecar_files(graph)
        with quiet_transformers(), loading_errors(folder):
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
            self._processor = load_processor(Checkpoint.open(str(folder)), trust_remote_code)
            if not (folder / "generation_config.json").is_file():
                raise InvalidInputError(f"{graph} cannot generate: there is no generation_config.json in {folder}")
            self._rules = transformers.GenerationConfig.from_pretrained(folder)
        if (tokenizer := tokenizer_of(self._processor)) is None:
            raise ModelFileError(f"there is no tokenizer in {folder}")
        self.tokenizer = tokenizer
        self._is_whisper = config.model_type == "whisper" and self.graphs.encoder is not None
        self._model = (WhisperSessionModel if self._is_whisper else SessionModel)(self.graphs, config)

    def generate(self, request: Request, on_text: Callable[[str], object] | None = None) -> list[Generation]:
        """`on_text` gets a lone result's text piece by piece. Beams and timestamps settle only at the end."""
        self._check(request)
        settings = settings_for(request, self._rules)
        settings.use_cache = self.graphs.has_cache
        with quiet_transformers(), torch.random.fork_rng(devices=[], enabled=request.seed is not None):
            if request.seed is not None:
                torch.default_generator.manual_seed(request.seed)
            batches = self._batches(request)
            is_lone = sum(len(next(iter(batch.values()))) for batch in batches) == 1
            stream = TextStream(self.text_of, on_text) if on_text and is_lone else None
            options: dict[str, object] = {"streamer": stream} if stream and (settings.num_beams or 1) == 1 else {}
            if request.stop:
                options["stopping_criteria"] = [StopStrings(self.tokenizer, request.stop)]
            run = self._transcribe if self._is_whisper else self._complete
            results = [result for batch in batches for result in run(batch, request, settings, options)]
        if stream:
            stream.finish(results[0].text)
        return results

    def text_of(self, tokens: Sequence[int]) -> str:
        ends = end_tokens_of(self._rules)
        kept = [token for token in tokens if token not in ends]
        return self.tokenizer.decode(kept, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def _check(self, request: Request) -> None:
        taken = (self.graphs.encoder or self.graphs.decoder).signature.slots
        wanted = "a prompt" if "input_ids" in taken else "--image" if "pixel_values" in taken else "--audio"
        given = {"a prompt": request.prompts or request.messages, "--image": request.image, "--audio": request.audio}
        if self.graphs.takes_images:
            del given["--image"]
        if [name for name, value in given.items() if value] != [wanted] or (request.is_chat and wanted != "a prompt"):
            others = "and --image if you like" if self.graphs.takes_images else "and no other input"
            raise InvalidInputError(f"this model takes {wanted}, {others}")
        known = [name.strip("<|>") for name in getattr(self._rules, "lang_to_id", None) or ()]
        if (request.language or request.translate) and not (known and self._is_whisper):
            flag = "--language to choose from" if request.language else "--translate to translate from"
            raise InvalidInputError(f"this model has no languages for {flag}")
        if request.language and request.language not in known:
            raise InvalidInputError(f"the model has no language {request.language!r}; it has {listed(known, 120)}")
        if request.timestamps and not (self._is_whisper and hasattr(self._rules, "no_timestamps_token_id")):
            raise InvalidInputError("this model writes no timestamps; leave out --timestamps")

    def _batches(self, request: Request) -> list[Tensors]:
        """Prompts run together. Sounds and pictures run one by one, but all are read first."""
        if request.audio:
            return [self._heard(path) for path in request.audio]
        if request.image and not self.graphs.takes_images:
            images = self._preprocessor("image_processor", transformers.ImageProcessingMixin)
            return [self._for_encoder(images([read_image(path)], return_tensors="pt")) for path in request.image]
        encoder = PromptEncoder(self.graphs, self._processor, self.tokenizer, bool(self._rules.repetition_penalty))
        return [encoder.batch_for(request)]

    def _heard(self, path: File) -> Tensors:
        extractor = self._preprocessor("feature_extractor", transformers.SequenceFeatureExtractor)
        rate = extractor.sampling_rate
        samples, whole = read_audio(path, rate), {}
        if len(samples) > (most := getattr(extractor, "n_samples", len(samples))):
            if not (self._is_whisper and hasattr(self._rules, "no_timestamps_token_id")):
                lengths = f"lasts {len(samples) / rate:.1f} s, and the model hears {most / rate:g} s at a time"
                raise InvalidInputError(f"{os.fspath(path)} {lengths}; split it")
            whole = {"truncation": False, "padding": "longest"}
        return self._for_encoder(extractor([samples], sampling_rate=rate, return_tensors="pt", **whole))

    def _for_encoder(self, features: Tensors) -> Tensors:
        assert self.graphs.encoder is not None
        return {name: features[name] for name in self.graphs.encoder.signature.slots if name in features}

    def _preprocessor(self, name: str, kind: type[_Member]) -> _Member:
        if (found := member_of(self._processor, name, kind)) is None:
            raise ModelFileError(f"no {name.replace('_', ' ')} was saved beside the model")
        return found

    def _complete(
        self, batch: Tensors, request: Request, settings: transformers.GenerationConfig, options: dict[str, object]
    ) -> list[Generation]:
        if self.graphs.encoder and settings.decoder_start_token_id is None and settings.bos_token_id is None:
            raise ModelFileError("generation_config.json names no decoder_start_token_id")
        start = 1 if self.graphs.encoder else batch["input_ids"].shape[1]
        settings.max_new_tokens = self._room_for(request.max_new_tokens or DEFAULT_NEW_TOKENS, start)
        rows = self._model.generate(**batch, generation_config=settings, **options)[:, start:].tolist()
        ends = end_tokens_of(settings)
        rows = [row[: next((at + 1 for at, token in enumerate(row) if token in ends), None)] for row in rows]
        return [Generation(self.text_of(row), row) for row in rows]

    def _transcribe(
        self, batch: Tensors, request: Request, settings: transformers.GenerationConfig, options: dict[str, object]
    ) -> list[Generation]:
        config = self._model.config
        is_timed = request.timestamps or batch["input_features"].shape[-1] > 2 * config.max_source_positions
        default = config.max_target_positions - _WHISPER_PROMPT
        settings.max_new_tokens = self._room_for(request.max_new_tokens or default, _WHISPER_PROMPT)
        task = "translate" if request.translate else "transcribe"
        (found,) = self._model.generate(
            **batch,
            generation_config=settings,
            language=request.language,
            task=task if getattr(settings, "lang_to_id", None) else None,
            temperature=(settings.temperature or 1.0) if settings.do_sample else None,
            return_timestamps=is_timed,
            return_segments=True,
            **{name: value for name, value in options.items() if not (is_timed and name == "streamer")},
        )["segments"]
        tokens = [token for segment in found for token in segment["tokens"].tolist()]
        if not is_timed and len(tokens) >= settings.max_new_tokens:
            warnings.warn(f"the transcript is cut at {len(tokens)} tokens", stacklevel=3)
        segments = [
            Segment(round(float(span["start"]), 3), round(float(span["end"]), 3), self.text_of(span["tokens"].tolist()))
            for span in found
        ]
        return [Generation(self.text_of(tokens), tokens, segments if request.timestamps else [])]

    def _room_for(self, count: int, prompt_length: int) -> int:
        limit = setting(
            self._model.config.get_text_config(decoder=True), "max_target_positions", "max_position_embeddings"
        )
        if limit is None or not 0 < limit < prompt_length + count:
            return count
        if prompt_length >= limit:
            raise InvalidInputError(f"the prompt has {prompt_length} tokens, and the model has {limit} positions")
        warnings.warn(
            f"the model has {limit} positions, so at most {limit - prompt_length} tokens follow", stacklevel=2
        )
        return limit - prompt_length
