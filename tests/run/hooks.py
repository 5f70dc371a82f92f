"""Callbacks that the tests add to a run through its config, to break it at a chosen step."""

import os
import signal

from lightning.pytorch import Callback


class Crash(Exception):
    pass


class Disturb(Callback):
    """Does what the environment variable DISTURB says, such as "SIGTERM 5", so that the config stays the same."""

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        what, _, step = os.environ.get("DISTURB", "").partition(" ")
        if not step or trainer.global_step != int(step) or trainer.global_rank != trainer.world_size - 1:
            return
        if what == "crash":
            raise Crash("as the test asked")
        os.kill(os.getpid(), getattr(signal, what))

    def on_test_start(self, trainer, pl_module):
        what, _, when = os.environ.get("DISTURB", "").partition("@")
        if when == "test":
            os.kill(os.getpid(), getattr(signal, what))


DISTURB = "+callbacks.disturb._target_=tests.run.hooks.Disturb"
