"""The DataLoaders that a loop is iterating over."""

from typing import Any

from torch.utils.data.dataloader import _BaseDataLoaderIter

from lightning_finetune.audit.living import living


class RunningLoader:
    """A loader's iterator does not lead back to it, and has no public names."""

    def __init__(self, iterator: Any) -> None:
        self.dataset = iterator._dataset
        self.collate_fn = iterator._collate_fn
        self.workers: int = iterator._num_workers
        self.worker_init_fn = getattr(iterator, "_worker_init_fn", None)
        self.start_method = next((each._start_method for each in getattr(iterator, "_workers", ())), None)
        self.makes_batches: bool = iterator._auto_collation
        self.batch_size: int | None = getattr(iterator._index_sampler, "batch_size", None)
        self.batches_given: int = iterator._num_yielded


def running_loaders() -> dict[int, RunningLoader]:
    """By the identity of their iterators."""
    return {id(each): RunningLoader(each) for each in living(_BaseDataLoaderIter) if hasattr(each, "_num_yielded")}
