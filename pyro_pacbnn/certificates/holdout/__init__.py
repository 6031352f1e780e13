"""The hold-out bound: a fixed function, tested on rows that it has not seen."""
