"""One reader or writer for each format of data file."""
