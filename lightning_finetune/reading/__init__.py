"""Files to rows: any usual format, compression, encoding and layout, read as strings. It knows of no task.

`opening.open_table` takes a file through `unpacking`, `decoding` and one of `formats/`, and gives a `rows.Table`.
The other modules tell what its cells and columns hold.
"""
