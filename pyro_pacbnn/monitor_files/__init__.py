"""`pacbnn monitor`: files of newly labelled rows, for the monitor of a folder."""
