"""How a sentence-transformers checkpoint turns a text into a vector: its prompt, its pooling and its other modules."""

import json
import warnings
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from lightning_finetune.data.text.hub import load_pretrained
from lightning_finetune.errors import ConfigError, FineTuneWarning
from lightning_finetune.extras import import_extra
from lightning_finetune.old_runs import old_run
from lightning_finetune.wording import listing

# In the encoder's config, which goes into checkpoints and model folders.
POOLING_KEY = "sentence_pooling"
# By their keys in older checkpoints, in the order in which the vectors are joined.
_POOLING_MODES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
# After the pooling, these leave a vector's direction as it is.
_OF_NO_CONSEQUENCE = ("Normalize", "Dropout")
_WITHOUT_IT = (
    "To use its encoder alone, load that with AutoModel and AutoTokenizer, and save both with save_pretrained."
)
_STARTS_OF_TEXTS = ("What is it?", "tea", "12 cups", '"Quoted"', "很好")


class Recipe(NamedTuple):
    name: str
    revision: str | None
    # The names of the classes, in order.
    modules: list[str]
    pooling: list[str]
    pools_prompt: bool
    prompt: str
    lower_case: bool


def read_recipe(name: str, revision: str | None) -> Recipe | None:
    """None for any other checkpoint, such as a cross-encoder, and for an old run, which began without it."""
    if old_run():
        return None

    def stored(file: str) -> Any:
        path = _fetched(name, file, revision)
        return json.loads(path.read_text(encoding="utf-8-sig")) if path else None

    try:
        modules = stored("modules.json")
        general = (modules and stored("config_sentence_transformers.json")) or {}
        if not modules or general.get("model_type", "SentenceTransformer") != "SentenceTransformer":
            return None
        kinds = [module["type"].rpartition(".")[2] for module in modules]
        pooling = {}
        if "Pooling" in kinds:
            file = f"{modules[kinds.index('Pooling')]['path']}/config.json"
            if (pooling := stored(file)) is None:
                raise ValueError(f"{file} is missing")
        modes = pooling.get("pooling_mode") or [mode for key, mode in _POOLING_MODES.items() if pooling.get(key)]
        default = general.get("default_prompt_name")
        return Recipe(
            name=name,
            revision=revision,
            modules=kinds,
            pooling=[modes] if isinstance(modes, str) else list(modes) or ["mean"],
            pools_prompt=pooling.get("include_prompt", True),
            prompt=(default and general["prompts"][default]) or "",
            lower_case=(stored("sentence_bert_config.json") or {}).get("do_lower_case", False),
        )
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise ConfigError(
            f"The files of sentence-transformers in {name} cannot be read: {error!r}\nFetch it again. {_WITHOUT_IT}"
        ) from error


def _fetched(name: str, file: str, revision: str | None) -> Path | None:
    if Path(name).is_dir():
        return Path(name, file) if Path(name, file).is_file() else None
    hub = import_extra("huggingface_hub", "text", "A pretrained text model")
    try:
        return Path(hub.hf_hub_download(name, file, revision=revision))
    except hub.errors.EntryNotFoundError:
        return None


def adopt_pooling(config: Any, recipe: Recipe, prompt_of_tokenizer: str) -> str:
    """Store the pooling in the encoder's config. Returns what the run should say of the head above it."""
    unknown = [mode for mode in recipe.pooling if mode not in _POOLING_MODES.values()]
    if unknown or recipe.modules[:2] != ["Transformer", "Pooling"]:
        parts = f"the pooling {listing(unknown)}" if unknown else f"the modules {listing(recipe.modules)}"
        raise ConfigError(
            f"{recipe.name} has {parts}, but must start with a Transformer and a known Pooling.\n{_WITHOUT_IT}"
        )
    skipped, remarks = 0, []
    if recipe.prompt and recipe.prompt != prompt_of_tokenizer:
        warnings.warn(
            f"{recipe.name} expects the prompt {recipe.prompt!r}, which only its own tokenizer adds. Leave "
            "data.tokenizer out.",
            FineTuneWarning,
            stacklevel=2,
        )
    elif recipe.prompt and not recipe.pools_prompt:
        stock = load_pretrained("AutoTokenizer", recipe.name, recipe.revision)
        ids = stock(recipe.prompt)["input_ids"]
        skipped = len(ids) - (ids[-1] in stock.all_special_ids)
    normalizes = recipe.modules[2:3] == ["Normalize"]
    setattr(config, POOLING_KEY, {"modes": recipe.pooling, "skipped": skipped, "normalizes": normalizes})
    if recipe.pooling != ["mean"] or skipped:
        remarks.append(f"It reads the encoder's own pooling: {listing(recipe.pooling)}.")
    if others := [kind for kind in recipe.modules[2:] if kind not in _OF_NO_CONSEQUENCE]:
        remarks.append(f"It takes the place of the modules {listing(others)}.")
    return " ".join(remarks)


def prepare_texts(backend: Any, recipe: Recipe) -> None:
    """Put the prompt into the tokenizer, so that each client and each window of a long text gets it unasked."""
    tokenizers = import_extra("tokenizers", "text", "A text model")

    def normalize_first(step: Any) -> None:
        steps = [step] if backend.normalizer is None else [step, backend.normalizer]
        backend.normalizer = tokenizers.normalizers.Sequence(steps)

    if recipe.lower_case:
        normalize_first(tokenizers.normalizers.Lowercase())
    if not recipe.prompt:
        return
    ids, rest = _parted(backend, recipe.prompt)
    if ids:
        backend.post_processor = tokenizers.processors.TemplateProcessing(**_templates(backend, recipe.prompt, ids))
    if rest:
        normalize_first(tokenizers.normalizers.Prepend(rest))


def _parted(backend: Any, prompt: str) -> tuple[list[int], str]:
    """The prompt's fixed tokens, and its end where that joins the text's first token, as a space does for GPT-2."""

    def ids(text: str) -> list[int]:
        return list(backend.encode(text, add_special_tokens=False).ids)

    ways = [(prompt.rstrip(), ""), *((prompt[:at], prompt[at:]) for at in range(len(prompt), -1, -1))]
    return next(
        (ids(fixed), rest)
        for fixed, rest in ways
        if all(ids(fixed) + ids(rest + text) == ids(prompt + text) for text in _STARTS_OF_TEXTS)
    )


def _templates(backend: Any, sample: str, prompt_ids: list[int]) -> dict[str, Any]:
    """Those that the tokenizer follows, whatever its kind of processor, with the prompt before the first text."""
    marks = {"prompt": prompt_ids}

    def template(*texts: str) -> list[str]:
        encoding, pieces = backend.encode(*texts), []
        tokens = zip(encoding.sequence_ids, encoding.type_ids, encoding.ids, strict=True)
        for (text, type_id), group in groupby(tokens, lambda token: token[:2]):
            if text is None:
                marks[name := f"marks{len(marks)}"] = [token[2] for token in group]
            names = [name] if text is None else ["$B"] if text else ["prompt", "$A"]
            pieces += [f"{each}:{type_id}" for each in names]
        return pieces

    single, pair = template(sample), template(sample, sample)
    special = [{"id": name, "ids": ids, "tokens": list(map(backend.id_to_token, ids))} for name, ids in marks.items()]
    return {"single": single, "pair": pair, "special_tokens": special}
