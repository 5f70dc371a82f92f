"""Runs a script, and notes twenty times a second which phase it is in. command.py starts it, in any environment.

    python command_clock.py SECONDS.json SCRIPT [ITS ARGUMENTS]

It imports nothing of the script's and wraps nothing, so the script runs as it does for a user.
"""

import json
import runpy
import sys
import threading
import time
from collections import Counter
from pathlib import Path

# In the order of a run, with the functions that show each: ours, those of c256e4d, and those of command_trainer.py.
FUNCTIONS_OF_PHASE = {
    "imports": ["_find_and_load"],
    "reading and tokenizing": ["_load_data", "read_rows"],
    "loading the model": ["_make_model", "load_model"],
    "frozen pass": ["prepare_start"],
    "trial of the export": ["_try_early"],
    "training steps": ["_fit_impl", "_inner_training_loop"],
    "validation": ["validation_step"],
    "checkpoints": ["save_checkpoint", "amend_weights_file", "save_model"],
    "calibration": ["on_test_start"],
    "test": ["_test_impl", "evaluation_loop"],
    "export": ["export_checked", "export_gathered"],
    "served check": ["check_served", "compare_files"],
    "baselines and report": ["_finish"],
}
PHASE_OF_FUNCTION = {name: phase for phase, names in FUNCTIONS_OF_PHASE.items() for name in names}


def phase_of(frame):
    """That of the innermost function which has one. Older releases test through `validation_step`."""
    phases = []
    while frame:
        phases += filter(None, [PHASE_OF_FUNCTION.get(frame.f_code.co_name)])
        frame = frame.f_back
    return next((phase for phase in phases if phase != "validation" or "test" not in phases), None)


def watch(seconds, ended):
    looked = time.perf_counter()
    while not ended.wait(0.05):
        phase = phase_of(sys._current_frames()[threading.main_thread().ident])
        before, looked = looked, time.perf_counter()
        if phase:
            seconds[phase] += looked - before


def main():
    output, *sys.argv = sys.argv[1:]
    sys.path[0] = str(Path(sys.argv[0]).parent)
    seconds, ended = Counter(), threading.Event()
    watcher = threading.Thread(target=watch, args=[seconds, ended])
    watcher.start()
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    finally:
        ended.set()
        watcher.join()
        Path(output).write_text(json.dumps(seconds))


if __name__ == "__main__":
    main()
