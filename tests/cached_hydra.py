"""Lets Hydra read and merge the checkout's config files once, where it would do so twice for each command."""

import pickle
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import ConfigRepository
from hydra._internal.hydra import Hydra
from hydra.core.config_store import ConfigStore

from tests.forks import ROOT


@contextmanager
def configs_cached():
    stored = {}
    stock_load, stock_merge = ConfigRepository.load_config, ConfigLoaderImpl._compose_config_from_defaults_list

    def once(repository, key, make):
        sources = repository.get_sources()
        if any(source.scheme() == "file" and not Path(source.path).is_relative_to(ROOT) for source in sources):
            return make()  # A test may write that folder again.
        key = key, *(source.full_path() for source in sources)
        if key not in stored:
            stored[key] = pickle.dumps(make())
        return pickle.loads(stored[key])

    def load(self, config_path):
        return once(self, config_path, lambda: stock_load(self, config_path))

    def merge(self, defaults, repo):
        files = tuple((default.config_path, default.package) for default in defaults)
        return once(repo, files, lambda: stock_merge(self, defaults, repo))

    stock_mode = Hydra.get_mode

    def mode(self, config_name, overrides):
        """Hydra would compose the whole config for this one key, which no file of the tests sets."""
        return stock_mode(self, config_name, overrides) if "hydra.mode" in " ".join(overrides) else None

    with (
        mock.patch.object(Hydra, "get_mode", mode),
        # Composing only reads the store, and would copy all of it first.
        mock.patch.object(ConfigStore, "__deepcopy__", lambda self, memo: self, create=True),
        mock.patch.object(ConfigRepository, "load_config", load),
        mock.patch.object(ConfigLoaderImpl, "_compose_config_from_defaults_list", merge),
    ):
        yield
