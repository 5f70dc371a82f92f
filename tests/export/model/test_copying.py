import pytest

from lightning_finetune.export.model.copying import copy_model
from tests.unpadding.tiny import FAMILIES, stock_and_unpadded


@pytest.mark.parametrize("family", FAMILIES)
def test_every_attribute_keeps_its_type_and_no_container_is_shared(family):
    _, model = stock_and_unpadded(family)
    for original, duplicate in zip(model.modules(), copy_model(model).modules(), strict=True):
        for name, copied in vars(duplicate).items():
            value = vars(original)[name]
            assert type(copied) is type(value), name
            if isinstance(value, list | dict | set) or name in ("config", "forward"):
                assert copied is not value, name
