"""A reader for each format of file. Delimited text and workbooks share `grids`, which finds the header."""
