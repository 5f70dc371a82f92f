import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_finetune.data.strings import Labels, Strings


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(items=st.lists(st.text(st.characters())), part=st.slices(8))
def test_strings_behave_like_a_list(items, part):
    strings = Strings(items[:2])
    strings.extend(items[2:])
    assert strings == items
    assert strings != [*items, ""]
    assert strings[part] == items[part]
    assert [strings[at] for at in np.arange(-len(items), len(items))] == items + items
    assert pickle.loads(pickle.dumps(strings)) == strings
    for outside in (len(items), -len(items) - 1):
        with pytest.raises(IndexError):
            strings[outside]


def test_strings_extend_by_themselves():
    strings = Strings(["a", "é"])
    strings.extend(strings)
    assert strings == ["a", "é", "a", "é"]
    assert strings != "aéaé"


def test_labels_behave_like_a_list():
    labels = Labels(["no", "yes"], np.array([1, 0, 1]))
    assert labels == ["yes", "no", "yes"]
    assert (labels[-1], labels[1:], labels.count("yes")) == ("yes", ["no", "yes"], 2)
