import inspect
import json

import torch

from lightning_finetune.introspect import sites
from lightning_finetune.introspect.sites import Line, frames, line_to_show, lines_in, project_lines

OWN, INSTALLED = Line("/project/net.py", 3), Line("/lib/site-packages/detector/boxes.py", 40)
PLUMBING = [Line(module.__file__, 1) for module in (json, torch, sites)]


def test_the_users_line_comes_first_and_that_of_a_framework_never():
    assert line_to_show([*PLUMBING, INSTALLED, OWN, Line("/project/train.py", 9)]) == OWN
    assert line_to_show([*PLUMBING, INSTALLED]) == INSTALLED
    assert line_to_show(PLUMBING) is None
    assert (str(OWN), str(INSTALLED)) == ("net.py:3", "boxes.py:40 in detector")


def test_a_stack_and_a_printed_traceback_give_the_same_lines():
    running, number = line_to_show(project_lines(frames())), inspect.currentframe().f_lineno
    printed = f'File "{OWN.file}", line 3, in forward\n  File "{__file__}", line {number}, in test'
    assert lines_in(printed) == [running, OWN]
