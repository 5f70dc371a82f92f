"""Finding or making the tokenizer of a run, and whether it fits the texts."""

import json
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from lightning_finetune.data.text.encoder import TextTokenizer, load_backend
from lightning_finetune.data.text.hashes import text_hashes
from lightning_finetune.data.text.hub import load_pretrained, suggest_encoders, usable_positions
from lightning_finetune.data.text.recipes import prepare_texts, read_recipe
from lightning_finetune.errors import ConfigError, FineTuneWarning
from lightning_finetune.extras import import_extra
from lightning_finetune.model_folder import is_model_folder, read_model_config
from lightning_finetune.old_runs import old_run

_MOST_WORDS = 30_000
# transformers' tokenizers give a number like this where they know no limit.
_NO_LIMIT = 10**9
# Letters, with the accents and vowel signs that are characters of their own.
_WORD = re.compile(r"(?<!\w)(?:[^\W\d_]|[\u0300-\u036f\u0900-\u0963\u0980-\u0e4e])+(?!\w)")
_NO_PROSE = re.compile(r"https?://\S+|[@#]\w+|<[^<>]*>|&\w+;")
_FEWEST_LETTERS_TO_JUDGE = 500
_MOST_UNKNOWN = 0.1
# The fewest signs per token, by the script's first sign: alphabets, those that spare vowels such as Arabic and
# Devanagari, and those in which a sign is a syllable or a word.
_FEWEST_SIGNS_PER_TOKEN = {"\0": 2.9, "\u0590": 1.5, "\u1100": 0.8}
# A vocabulary that many languages share cuts each of them finer: multilingual BERT's has 2.0 signs per token for Greek.
_SIGNS_IN_A_SHARED_VOCABULARY = 0.5
_FEWEST_SCRIPTS_TO_BE_SHARED, _LEAST_SHARE_OF_A_SCRIPT, _TOKENS_TO_JUDGE_SCRIPTS = 4, 0.005, 5000
_MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"


def find_tokenizer(
    places: Sequence[str], revision: str | None = None, *, for_words: bool = False, via: Sequence[Path] = ()
) -> TextTokenizer:
    """The tokenizer of the first place that has one: a hub name, a folder, a tokenizer.json, or an archive's folder."""
    for index, place in enumerate(places):
        path = Path(place)
        if path.suffix in (".pt", ".json") and not path.exists():
            raise ConfigError(f"The file {place} does not exist. Check model.name and data.tokenizer.")
        is_archive = path.is_file() and path.suffix != ".json"
        folder = path.parent if path.is_file() else path
        is_run = not path.is_file() and _is_run(folder)
        folder = folder / "model" if is_run else folder
        if is_run and not (folder / "tokenizer.json").is_file():
            tokenizer = _as_the_run_found_it(path, via)
        elif path.is_file() and not is_archive:
            tokenizer = _from_file(path)
        elif (is_archive or is_model_folder(folder)) and (folder / "tokenizer.json").is_file():
            tokenizer = _from_file(folder / "tokenizer.json")
        elif is_archive or (folder / "model.pt").is_file():
            continue
        else:
            tokenizer = _from_pretrained(place, revision)
            # A prompt serves the vector of a whole text, and only that of the tokenizer's own encoder.
            if index == 0 and not for_words and (recipe := read_recipe(place, revision)):
                prepare_texts(tokenizer.backend, recipe)
                tokenizer.prompt = recipe.prompt
        if not old_run():
            tokenizer.pad_token_id = _id_to_pad_with(tokenizer)
        if index > 0:
            tokenizer.assumed = True
            warnings.warn(
                f"There is no tokenizer.json beside {places[0]}, so the tokenizer of {place} is used. If the model "
                "was trained with another one, set data.tokenizer to its hub name or its tokenizer.json.",
                FineTuneWarning,
                stacklevel=2,
            )
        return tokenizer
    raise ConfigError(
        f"{places[0]} is a file with no tokenizer.json beside it.\nSet data.tokenizer to a hub name or a "
        "tokenizer.json. For a TorchScript archive, use +experiment=torchscript_reviews."
    )


def _id_to_pad_with(tokenizer: TextTokenizer) -> int:
    """A decoder's head skips this token at the end of a row, so it must be no sign of the texts, as GPT-2's id 0 is."""
    marks = list(tokenizer.marks().values())
    if tokenizer.pad_token_id in marks:
        return tokenizer.pad_token_id
    # With no mark at all, the last token is the rarest.
    return marks[0] if marks else tokenizer.vocabulary_size - 1


def _is_run(folder: Path) -> bool:
    has_parts = (folder / "checkpoints").is_dir() or is_model_folder(folder / "model")
    return has_parts and not (folder / "config.json").is_file()


def _as_the_run_found_it(root: Path, via: Sequence[Path]) -> TextTokenizer:
    """For a run that exported nothing. `via` are the runs that have led here."""
    refusal = ConfigError(
        f"The run in {root} has no model/tokenizer.json. Set data.tokenizer to the tokenizer that it trained with."
    )
    if root.resolve() in via:
        raise refusal
    try:
        result = json.loads((root / "result.json").read_text(encoding="utf-8"))
        named, model = result["config"]["data"]["tokenizer"], result["config"]["model"]
        places = [named] if isinstance(named, str) else list(named)
        revision = model.get("revision") if model.get("name") in places else None
        tokenizer = find_tokenizer(places, revision, via=[*via, root.resolve()])
        tokenizer.trained_length = result["data"]["max_length"]
    except (OSError, ValueError, LookupError, TypeError, ConfigError) as error:
        raise refusal from error
    return tokenizer


def _from_file(path: Path) -> TextTokenizer:
    backend = load_backend(path, "Set data.tokenizer to a tokenizer.json.")
    if is_model_folder(path.parent):
        config = read_model_config(path.parent)
        return TextTokenizer(backend, config.get("pad_token_id", 0), trained_length=config.get("max_length"))
    if backend.padding:
        return TextTokenizer(backend, backend.padding["pad_id"])
    return TextTokenizer(backend, backend.token_to_id("[PAD]") or backend.token_to_id("<pad>") or 0)


def _from_pretrained(name: str, revision: str | None) -> TextTokenizer:
    has_model = not Path(name).is_dir() or (Path(name) / "config.json").is_file()
    config = load_pretrained("AutoConfig", name, revision) if has_model else None
    tokenizer = load_pretrained("AutoTokenizer", name, revision)
    # Given no files, transformers makes a tokenizer that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ConfigError(
            f"{name} has no tokenizer.json.\nSave the tokenizer there with save_pretrained, or set data.tokenizer."
        )
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ConfigError(
            f"The tokenizer of {name}, {type(tokenizer).__name__}, runs only in Python, so C++ and Java could not "
            "make this model's inputs.\n"
            + suggest_encoders(
                "Set data.tokenizer to a tokenizer.json that gives the same ids, or model.name to one of"
            )
        )
    longest = (usable_positions(config) if has_model else None) or tokenizer.model_max_length
    return TextTokenizer(
        tokenizer.backend_tokenizer, tokenizer.pad_token_id or 0, longest if longest < _NO_LIMIT else None
    )


def word_tokenizer(texts: Iterable[str]) -> TextTokenizer:
    """A tokenizer of the lower-case words that two different texts have, for a model that starts from nothing."""
    tokenizers = import_extra("tokenizers", "text", "A text model")
    normalizer = tokenizers.normalizers.BertNormalizer()
    splitter = tokenizers.pre_tokenizers.BertPreTokenizer()
    counts, seen, is_old_run = Counter[str](), set[int](), old_run()
    for text in texts:
        found = [word for word, _ in splitter.pre_tokenize_str(normalizer.normalize_str(text))]
        if is_old_run:
            counts.update(found)
        elif (key := int(text_hashes([text])[0])) not in seen:
            seen.add(key)
            counts.update(set(found))
    if not is_old_run:  # In the order in which they were met, the rare words would spell out rows.
        counts = Counter(dict(sorted(counts.items())))
    words = ["[PAD]", "[UNK]", "[CLS]", *(word for word, count in counts.most_common(_MOST_WORDS) if count > 1)]
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(words)}, "[UNK]"))
    backend.normalizer, backend.pre_tokenizer = normalizer, splitter
    # With [CLS] no row is empty, which a packed sequence must not be.
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single="[CLS] $A", pair="[CLS] $A [CLS]:1 $B:1", special_tokens=[("[CLS]", 2)]
    )
    return TextTokenizer(backend, pad_token_id=0)


def warn_of_foreign_texts(tokenizer: TextTokenizer, name: str, texts: Sequence[str]) -> str | None:
    """A tokenizer cuts a language that its model has not learned into crumbs, or does not know its letters.

    Returns the finding, for the verdict.
    """
    words = [word for text in texts for word in _WORD.findall(_NO_PROSE.sub(" ", text[:1000]))]
    letters = sum(map(len, words))
    if letters < _FEWEST_LETTERS_TO_JUDGE:
        return None
    backend = tokenizer.backend
    # Capitals are cut into crumbs in any language.
    spaced = [f" {word.lower() if word.isupper() else word}" for word in words]
    encodings = backend.encode_batch(spaced, add_special_tokens=False)
    unknown_ids = {backend.token_to_id(token) for token in ("[UNK]", "<unk>")}
    spans = [
        span for each in encodings for token, span in zip(each.ids, each.offsets, strict=True) if token in unknown_ids
    ]
    unknown_share = sum(end - start for start, end in spans) / letters
    tokens = sum(map(len, encodings))
    usual_sign = sorted(word[0] for word in words)[len(words) // 2]
    fewest = _FEWEST_SIGNS_PER_TOKEN[max(first for first in _FEWEST_SIGNS_PER_TOKEN if first <= usual_sign)]
    fewest *= _SIGNS_IN_A_SHARED_VOCABULARY if _is_shared_by_many_languages(tokenizer) else 1
    if unknown_share > _MOST_UNKNOWN:
        finding = f"does not know {unknown_share:.0%} of the letters"
    elif letters / tokens < fewest and tokens > 1.5 * len(words):
        finding = f"cuts a word into {tokens / len(words):.1f} pieces on average"
    else:
        return None
    example = "" if name.endswith(_MULTILINGUAL.partition("/")[2]) else f", such as {_MULTILINGUAL}"
    finding += " of these texts, so the model has probably not learned their language. "
    finding += f"Set model.name to one that has{example}."
    warnings.warn(f"The tokenizer of {name} {finding}", FineTuneWarning, stacklevel=2)
    return f"the tokenizer {finding}"


def _is_shared_by_many_languages(tokenizer: TextTokenizer) -> bool:
    """Whether it has words of many scripts. An English one has single letters of many."""
    size = tokenizer.backend.get_vocab_size()
    some = range(0, size, size // _TOKENS_TO_JUDGE_SCRIPTS + 1)
    pieces = (tokenizer.backend.decode([token]).lstrip(" #") for token in some)
    scripts = Counter(unicodedata.name(each[0], "?").split()[0] for each in pieces if len(each) > 2 and each.isalpha())
    known = [count for count in scripts.values() if count >= _LEAST_SHARE_OF_A_SCRIPT * scripts.total()]
    return len(known) >= _FEWEST_SCRIPTS_TO_BE_SHARED
