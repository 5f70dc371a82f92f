from importlib.util import find_spec

# Only the venv of `make test-projects` has the packages.
collect_ignore_glob = [] if find_spec("darts") else ["*.py"]
