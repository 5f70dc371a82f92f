import pytest
import torch
from torch import nn

from lightning_finetune import ConfigError, FineTuneWarning
from lightning_finetune.data.text import TextData
from lightning_finetune.models.archive import archive_classifier
from lightning_finetune.torchscript import access
from tests import tiny


class Encoder(nn.Module):
    def __init__(self, tokens=27):
        super().__init__()
        self.embedding = nn.Embedding(tokens, 8)

    def forward(self, ids, mask):
        return self.embedding(ids)


class Reordered(Encoder):
    def forward(self, input_ids, token_type_ids, attention_mask):
        return self.embedding(input_ids + token_type_ids) * attention_mask[..., None], attention_mask


class Pooled(Encoder):
    def forward(self, ids, mask):
        return (self.embedding(ids) * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


class IgnoresPadding(Encoder):
    def forward(self, ids, mask):
        return self.embedding(ids).mean(1)


class TakesNoMask(Encoder):
    def forward(self, ids):
        return self.embedding(ids)


@pytest.fixture
def build(tmp_path):
    bert, reviews = tiny.write_bert(tmp_path / "bert"), tiny.write_reviews(tmp_path / "r.csv", 300)

    def classifier_on(encoder):
        path = str(tmp_path / "encoder.pt")
        access.save(access.script(encoder), path)
        data = TextData(path=str(reviews), tokenizer=[path, str(bert)])
        with pytest.warns(FineTuneWarning, match="no tokenizer.json beside"):
            data.load(seed=0)
        return archive_classifier(data, name=path, default_encoder=str(bert)), data.inputs(data.splits["test"])

    return classifier_on


@pytest.mark.parametrize("kind", [Encoder, Reordered, Pooled])
def test_the_head_sits_on_the_mean_of_the_real_tokens(build, kind):
    encoder = kind()
    model, (ids, mask) = build(encoder)
    means = torch.stack([encoder.embedding(row[real.bool()]).mean(0) for row, real in zip(ids, mask, strict=True)])
    torch.testing.assert_close(model.eval()(ids, mask), model.head(means))


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (IgnoresPadding, "on the padding"),
        (TakesNoMask, r"it takes \(ids\)"),
        (lambda: Encoder(500), "no embedding table of that size"),
    ],
)
def test_an_archive_that_would_train_wrong_is_refused(build, make, expected):
    with pytest.raises(ConfigError, match=expected):
        build(make())
