"""From a model to a verified file. `exporter.py` is the way in, and `search.py` lists the formats."""
