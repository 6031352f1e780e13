"""Text models, with the pooling, length and prompt that sentence-transformers gives them."""

import copy
import hashlib
import json
from collections.abc import Iterator, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from pyro_pacbnn.nets.backbones.base import Backbone, BackboneError, library
from pyro_pacbnn.nets.backbones.locations import Location
from pyro_pacbnn.nets.backbones.weights import blank_pooler, whole_model

USUAL_LENGTH = 512
_NO_LIMIT = 10**9  # A tokenizer that states no limit reports a huge one.
_SAMPLE_TEXT = "A Fixed sentence, with 12 words or fewer: café!"
_POOLING_FOLDER = "1_Pooling"


class LanguageBackbone(Backbone):
    """Takes the dict that its `tokenize` gives.

    Attributes:
        tokenizer: That of transformers.
        most_tokens: A longer text is cut there.
        prompt: What the model asks to have in front of every text.
    """

    tokenizer: Any
    most_tokens: int
    prompt = ""

    def tokenize(self, texts: Sequence[str]) -> dict[str, Tensor]:
        """Inputs for `forward`. A text beyond `most_tokens` is cut there."""
        raise NotImplementedError

    def of_tokens(self, tokens: dict[str, Tensor]) -> Tensor:
        raise NotImplementedError

    def forward(
        self,
        input_ids: Any,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
    ) -> Tensor:
        if attention_mask is None:  # As the first layer of an `nn.Sequential` it gets the dict.
            return self.of_tokens(dict(input_ids))
        tokens = {"input_ids": input_ids, "attention_mask": attention_mask}
        if token_type_ids is not None:
            tokens["token_type_ids"] = token_type_ids
        return self.of_tokens(tokens)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        memo[id(self.tokenizer)] = self.tokenizer  # It is large, and no part of the network.
        twin = type(self).__new__(type(self))
        memo[id(self)] = twin
        twin.__setstate__(copy.deepcopy(vars(self), memo))
        return twin

    def token_checksum(self) -> str:
        cut = self.most_tokens, self.tokenizer.truncation_side
        described = json.dumps([cut, self.tokenizer.get_vocab()], sort_keys=True)
        return hashlib.sha256((described + self.prompt).encode()).hexdigest()

    def uncut_tokens(self, texts: Sequence[str]) -> Iterator[list[int]]:
        """Yield all the tokens of each text, however long it is."""
        for start in range(0, len(texts), 1024):
            chunk = [self.prompt + text for text in texts[start : start + 1024]]
            yield from self.tokenizer(chunk, verbose=False)["input_ids"]

    def lengths(self, texts: Sequence[str]) -> list[int]:
        """How many tokens each text has before it is cut."""
        return [len(tokens) for tokens in self.uncut_tokens(texts)]

    @torch.no_grad()
    def of_texts(self, texts: Sequence[str]) -> Tensor:
        device = next(self.parameters()).device
        return self(**{name: part.to(device) for name, part in self.tokenize(texts).items()})

    def sample_outputs(self) -> Tensor:
        return self.of_texts([_SAMPLE_TEXT])[0].cpu()

    def outputs_in_a_batch(self) -> Tensor:
        # A tiny vocabulary may know none of our words, so the other text has some of its own.
        own_words = " ".join(sorted(_ordinary_tokens(self.tokenizer))[-2:])
        return self.of_texts([_SAMPLE_TEXT, f"{own_words} {_SAMPLE_TEXT}"]).cpu()


class SentenceBackbone(LanguageBackbone):
    """Gives what `SentenceTransformer.encode` gives.

    Attributes:
        stages: The transformer, then its pooling and whatever else the model declares.
    """

    def __init__(self, location: Location, encoder: Any) -> None:
        super().__init__(location.name, location.commit)
        self.stages: Any = nn.Sequential(*encoder)
        self.tokenizer = encoder.tokenizer
        self.most_tokens = encoder.max_seq_length
        self.prompt = encoder.prompts.get(encoder.default_prompt_name) or ""
        self._kept_features = encoder.truncate_dim
        # Some tokenizers give nothing for an empty text.
        self._blank = "" if self.lengths([""])[0] else " "
        sample = self._preprocessed([_SAMPLE_TEXT])
        self._constants = {n: part for n, part in sample.items() if not isinstance(part, Tensor)}
        self._inputs = ["input_ids", "attention_mask"]
        if "token_type_ids" in sample and sample["token_type_ids"].any():
            self._inputs.append("token_type_ids")
        self.freeze()

    @property
    def model(self) -> nn.Module:
        """That of transformers."""
        return self.stages[0].auto_model

    def tokenize(self, texts: Sequence[str]) -> dict[str, Tensor]:
        tokens = self._preprocessed([text or self._blank for text in texts])
        return {name: tokens[name] for name in self._inputs}

    def _preprocessed(self, texts: list[str]) -> dict[str, Any]:
        return self.stages[0].preprocess(texts, prompt=self.prompt or None)

    def of_tokens(self, tokens: dict[str, Tensor]) -> Tensor:
        features = self.stages(tokens | self._constants)["sentence_embedding"]
        return features[:, : self._kept_features]


def from_sentence_transformers(location: Location) -> SentenceBackbone:
    _require_a_tokenizer(location)
    encoder = _sentence_transformer(location)
    model = encoder[0].auto_model
    # sentence-transformers does not say what was missing. The files are mapped, so this is quick.
    whole_model(type(model), location, config=model.config)
    blank_pooler(model)
    known = encoder.tokenizer.vocab_size
    if known > (getattr(model.config, "vocab_size", None) or known):
        raise BackboneError(
            f"The tokenizer of {location.name} has {known:,} tokens, and its model "
            f"{model.config.vocab_size:,}. Save the model's own tokenizer beside it."
        )
    pad_on_the_right(encoder.tokenizer)
    most_tokens = min(encoder.max_seq_length, _positions(model))
    encoder.max_seq_length = most_tokens if 0 < most_tokens < _NO_LIMIT else USUAL_LENGTH
    return SentenceBackbone(location, encoder)


def pad_on_the_right(tokenizer: Any) -> None:
    """On the left, padding would move a text's positions by the length of its batch-mates."""
    tokenizer.padding_side = "right"
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token


def _require_a_tokenizer(location: Location) -> None:
    """Without its files, transformers builds a tokenizer to which every word is unknown."""
    absent = BackboneError(
        f"The tokenizer's files, such as tokenizer.json, are missing from {location.name}. Save "
        "the model's tokenizer beside it."
    )
    kind = library("transformers").AutoTokenizer
    try:
        tokenizer = kind.from_pretrained(location.source, **location.options)
    except (TypeError, ValueError) as error:
        if _has_file(location, "tokenizer_config.json") or _has_file(location, "tokenizer.json"):
            raise
        raise absent from error
    if len(_ordinary_tokens(tokenizer)) < 2:
        raise absent


def _ordinary_tokens(tokenizer: Any) -> set[str]:
    return set(tokenizer.get_vocab()) - set(tokenizer.all_special_tokens)


def _has_file(location: Location, name: str) -> bool:
    find = library("sentence_transformers.util", "transformers").load_file_path
    is_local = location.commit is None
    return bool(find(location.source, name, revision=location.commit, local_files_only=is_local))


def _sentence_transformer(location: Location) -> Any:
    kind = library("sentence_transformers", "transformers").SentenceTransformer
    loading = {**location.options, "model_kwargs": {"dtype": torch.float32}}
    declarations = ("sentence_bert_config.json", f"{_POOLING_FOLDER}/config.json")
    if _has_file(location, "modules.json") or not any(
        _has_file(location, name) for name in declarations
    ):
        return kind(location.source, device="cpu", **loading)
    # Without modules.json the library would pass over what these files declare.
    modules = library("sentence_transformers.sentence_transformer.modules", "transformers")
    transformer = modules.Transformer.load(location.source, **loading)
    declared = modules.Pooling.load_config(
        location.source,
        subfolder=_POOLING_FOLDER,
        revision=location.commit,
        local_files_only=location.commit is None,
    )
    pooling = modules.Pooling(
        transformer.get_embedding_dimension(),
        declared.get("pooling_mode", "mean"),
        declared.get("include_prompt", True),
    )
    return kind(modules=[transformer, pooling], device="cpu", local_files_only=True)


def _positions(model: Any) -> int:
    """How many tokens it has positions for. RoBERTa's begin after the index of its padding."""
    table = getattr(getattr(model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    if table is not None and padding is not None:
        return len(table.weight) - padding - 1
    stated = getattr(model.config, "max_position_embeddings", None) or 0
    return stated if stated > 0 else _NO_LIMIT
