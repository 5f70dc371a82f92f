"""Stand-ins for the default run's rows and model, for machines with no network."""

import math
import random

WORDS = [f"w{number}" for number in range(30_517)]
SIZES = {
    "base": {},
    "minilm": {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536},
    "tiny": {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 32},
}


def generated_reviews(count, seed=0):
    """Texts of random words, each one token, with their labels. The lengths are log-normal, as the reviews' are."""
    rng = random.Random(seed)
    lengths = [max(round(rng.lognormvariate(math.log(70), 0.78)), 12) for _ in range(count)]
    return [(" ".join(rng.choices(WORDS, k=length)), rng.choice(["great", "other"])) for length in lengths]


def write_random_bert(folder, size):
    import transformers

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    transformers.BertTokenizer(vocab={word: at for at, word in enumerate(words)}).save_pretrained(folder)
    transformers.BertModel(transformers.BertConfig(**SIZES[size])).save_pretrained(folder)
    return folder
